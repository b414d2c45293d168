"""Parses the keys of a LoRA file into patches, from the header alone. A key is a root, then a suffix for its role."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from modelutils.errors import ModelUtilsError
from modelutils.lora.stated import StatedAlphas
from modelutils.storage.lowbit import companions, is_number
from modelutils.storage.source import Ref, Source

Shape = tuple[int, ...]

_PAIRS = (  # (down, up), in ComfyUI's order of preference
    (".lora_down.weight", ".lora_up.weight"),
    ("_lora.down.weight", "_lora.up.weight"),
    (".lora_A.weight", ".lora_B.weight"),
    (".lora.down.weight", ".lora.up.weight"),
    (".lora_A", ".lora_B"),
    (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
    (".lora_A.default.weight", ".lora_B.default.weight"),
)
_MID = ".lora_mid.weight"
_LYCORIS = {
    "lokr": ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2"),
    "loha": ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2"),
}
_DIRECT = {".set_weight": "set", ".diff": "diff", ".w_norm": "diff"}  # each beats the next, and all beat factors
_BIAS = (".diff_b", ".b_norm")
_GLORA = {name: f".{name}.weight" for name in ("a1", "a2", "b1", "b2")}
_MAGNITUDES = tuple(f".lora_magnitude_vector{end}" for end in ("", ".weight", ".default.weight", ".default"))
_CONTROLS = ("alpha", "dora_scale", "magnitude", "reshape_weight", "rescale")  # roles that are no factors
_TELLING = (  # suffixes that no model's own keys have
    *(suffix for pair in _PAIRS for suffix in pair),
    *(f".{role}" for roles in _LYCORIS.values() for role in roles),
    *(".set_weight", ".diff", ".diff_b", ".oft_blocks"),
)
_SUFFIXES = (
    *(*_TELLING, *_DIRECT, *_BIAS, *_GLORA.values(), *_MAGNITUDES),
    *(_MID, ".alpha", ".dora_scale", ".reshape_weight", ".rescale"),
)
_USO = {
    ".down.weight": ".lora_down.weight",
    ".up.weight": ".lora_up.weight",
    ".qkv_lora1.": ".img_attn.qkv.",
    ".qkv_lora2.": ".txt_attn.qkv.",
    ".proj_lora1.": ".img_attn.proj.",
    ".proj_lora2.": ".txt_attn.proj.",
    ".qkv_lora.": ".linear1_qkv.",
    ".proj_lora.": ".linear2.",
    ".processor.": ".",
}


@dataclass(frozen=True)
class Patch:
    """What one LoRA does to one weight or bias."""

    root: str
    kind: str  # lora, loha, lokr, glora, oft, diff or set
    parts: dict[str, Ref]  # by role
    shape: Shape = ()  # of the change; a convolution's may be flattened to two axes, and an OFT shows only its rows
    bias: bool = False
    grows: bool = False  # the weight is first zero-padded to this shape
    fault: str = ""  # why it cannot be used
    stated_scale: float = 1.0  # alpha / rank by the file's settings, if it has no alpha tensor

    @property
    def source(self) -> Source:
        return next(iter(self.parts.values())).source

    @property
    def name(self) -> str:
        return f"{self.root}.bias" if self.bias else self.root

    @property
    def factors(self) -> list[Ref]:
        """The tensors whose dtype is the layer's. Alpha is a control value, and has no say."""
        return [ref for role, ref in self.parts.items() if role not in _CONTROLS]

    @property
    def rank(self) -> int:
        """Of a plain factor pair, by its shape: a component that is all zeros still counts."""
        return flat(self.parts["up"].spec.shape)[1]

    @property
    def low_bit(self) -> bool:
        """Whether a factor is stored as integers or under a scale. ComfyUI widens plain fp8, and so do we."""
        return any(not is_number(ref.spec) or companions(ref.source, ref.key) for ref in self.factors)

    @property
    def magnitudes(self) -> dict[str, Ref]:
        """A DoRA's lengths, in ComfyUI's form or in PEFT's."""
        return {role: ref for role, ref in self.parts.items() if role in ("dora_scale", "magnitude")}

    @property
    def reads_weight(self) -> bool:
        """Whether it is computed from the weight, even without a DoRA's lengths."""
        return self.kind in ("oft", "glora")

    @property
    def needs_base(self) -> bool:
        return self.reads_weight or self.kind == "set" or bool(self.magnitudes)

    @property
    def has_alpha(self) -> bool:
        """An OFT's `alpha` is a limit to its rotation, and no scale."""
        return self.stated_scale != 1 or ("alpha" in self.parts and self.kind != "oft")

    def require_usable(self) -> None:
        """Raises unless arithmetic can be done on it."""
        fault = self.fault
        if not fault and self.low_bit:
            fault = "has low-bit factors, which cannot be scaled; use the full-precision LoRA, or `modelutils convert`"
        if fault:
            raise ModelUtilsError(f"{self.name} in {self.source.name} {fault} (--discard leaves a layer out)")


@dataclass
class Lora:
    source: Source
    patches: list[Patch] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # keys that have no effect in ComfyUI either


def flat(shape: Shape) -> Shape:
    """As a matrix, or as a vector if it has fewer axes."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (math.prod(shape),)


def is_lora(source: Source) -> bool:
    keys = set(_respell(source.specs).values())
    glora = (key.removesuffix(_GLORA["a1"]) for key in keys if key.endswith(_GLORA["a1"]))
    return any(key.endswith(_TELLING) for key in keys) or any(root + _GLORA["b2"] in keys for root in glora)


def key_for(root: str, role: str, *, kind: str = "lora", bias: bool = False, tucker: bool = False) -> str:
    """The key that we write: kohya's suffixes on kohya's roots and with a mid tensor, else PEFT's."""
    down, up = _PAIRS[0 if tucker or "." not in root else 2]
    value = ".diff_b" if bias else ".set_weight" if kind == "set" else ".diff"
    suffixes = {"down": down, "up": up, "mid": _MID, "value": value, "magnitude": _MAGNITUDES[0], **_GLORA}
    return root + suffixes.get(role, f".{role}")


def split_key(key: str) -> tuple[str, str]:
    """(root, suffix); the suffix is empty for a key that is not a LoRA's."""
    suffix = next((suffix for suffix in _SUFFIXES if key.endswith(suffix)), "")
    return key.removesuffix(suffix), suffix


def parse(source: Source) -> Lora:
    if not is_lora(source):
        raise ModelUtilsError(f"{source.name} is not a LoRA: none of its keys is a LoRA's")
    layers: dict[str, dict[str, Ref]] = defaultdict(dict)
    for key, spelling in _respell(source.specs).items():
        root, suffix = split_key(spelling)
        layers[root][suffix] = Ref(source, key)
    lora, stated = Lora(source), StatedAlphas(source)
    for root, refs in layers.items():
        if patch := _weight_patch(root, refs):
            if patch.kind == "lora" and not patch.fault and "alpha" not in patch.parts:
                patch = replace(patch, stated_scale=stated.scale(root, patch.rank))
            lora.patches.append(patch)
        if value := next(filter(None, map(refs.get, _BIAS)), None):
            lora.patches.append(Patch(root, "diff", {"value": value}, value.spec.shape, bias=True))
    used = {ref.key for patch in lora.patches for ref in patch.parts.values()}
    lora.ignored = [key for key in source.specs if key not in used]
    return lora


def _is_bfl_control(keys: Collection[str]) -> bool:
    return "img_in.lora_A.weight" in keys and "single_blocks.0.norm.key_norm.scale" in keys


def _respell(keys: Collection[str]) -> dict[str, str]:
    """Each key as ComfyUI looks it up, which differs for BFL control, USO and Wan Fun files."""
    prefix, changes = "", {"lora_unet__": "lora_unet_", ".bias.diff": ".diff_b"}
    if _is_bfl_control(keys):
        prefix, changes = "diffusion_model.", {".lora_B.bias": ".diff_b", "_norm.scale": "_norm.set_weight"}
    elif any(key.endswith((".processor.qkv_lora.up.weight", ".processor.qkv_lora2.up.weight")) for key in keys):
        prefix, changes = "diffusion_model.", _USO
    spellings = {key: prefix + key for key in keys}
    for old, new in changes.items():
        spellings = {key: spelling.replace(old, new) for key, spelling in spellings.items()}
    if len(set(spellings.values())) < len(keys):
        raise ModelUtilsError("the LoRA has two spellings of one key; remove one with `modelutils prune`")
    return spellings


def _weight_patch(root: str, refs: dict[str, Ref]) -> Patch | None:
    for suffix, kind in _DIRECT.items():
        if suffix in refs:
            return Patch(root, kind, {"value": refs[suffix]}, refs[suffix].spec.shape)
    spellings = [("oft", {"oft_blocks": ".oft_blocks"}), ("glora", dict(_GLORA))]
    spellings += [(kind, {role: f".{role}" for role in roles}) for kind, roles in _LYCORIS.items()]
    spellings += [("lora", {"down": down, "up": up}) for down, up in _PAIRS]
    for kind, suffixes in spellings:
        if any(suffix in refs for suffix in suffixes.values()):
            suffixes |= {"alpha": ".alpha", "dora_scale": ".dora_scale"}
            if kind == "lora":
                suffixes |= {"mid": _MID, "reshape_weight": ".reshape_weight"}
                if ".dora_scale" not in refs:
                    suffixes["magnitude"] = next(filter(refs.__contains__, _MAGNITUDES), _MAGNITUDES[0])
            elif kind == "oft":
                suffixes["rescale"] = ".rescale"
            return _factored(root, kind, {role: refs[suffix] for role, suffix in suffixes.items() if suffix in refs})
    return None


def _factored(root: str, kind: str, parts: dict[str, Ref]) -> Patch:
    shapes = {role: ref.spec.shape for role, ref in parts.items()}
    try:
        shape = _SHAPE_OF[kind](shapes)
        magnitude = shapes.get("dora_scale", shape[:1])
        _require(math.prod(shapes.get("alpha", ())) == 1 and all(0 not in part for part in shapes.values()))
        _require(magnitude[0] != shape[0] or math.prod(magnitude) == shape[0])
        _require(math.prod(shapes.get("magnitude", shape[:1])) == shape[0])
    except KeyError as role:
        return Patch(root, kind, parts, fault=f"lacks its {role} tensor")
    except (ValueError, IndexError):
        return Patch(root, kind, parts, fault=f"has tensors whose shapes do not fit together: {shapes}")
    widened = root == "diffusion_model.img_in" and _is_bfl_control(next(iter(parts.values())).source.specs)
    return Patch(root, kind, parts, shape, grows=widened or "reshape_weight" in parts)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _lora_shape(shapes: dict[str, Shape]) -> Shape:
    down, up, mid = shapes["down"], shapes["up"], shapes.get("mid")
    _require(len(down) > 1 and math.prod(up[1:]) == (mid or down)[0] and len(up) > 1)
    if mid is None:
        return up[0], *down[1:]
    _require(mid[1] == down[0] and math.prod(down[2:]) == 1)
    return up[0], down[1], *mid[2:]


def _product_shape(shapes: dict[str, Shape], name: str, core: str) -> Shape:
    """Of LyCORIS's `name_a @ name_b`, or of its Tucker form."""
    (a_rows, a_columns), (b_rows, b_columns) = shapes[f"{name}_a"], flat(shapes[f"{name}_b"])
    if core in shapes:
        _require(shapes[core][:2] == (a_rows, b_rows))
        return a_columns, b_columns, *shapes[core][2:]
    _require(a_columns == b_rows)
    return a_rows, b_columns


def _loha_shape(shapes: dict[str, Shape]) -> Shape:
    shape = _product_shape(shapes, "hada_w1", "hada_t1")
    _require(shape == _product_shape(shapes, "hada_w2", "hada_t2"))
    return shape


def _lokr_shape(shapes: dict[str, Shape]) -> Shape:
    rows, columns = shapes["lokr_w1"] if "lokr_w1" in shapes else _product_shape(shapes, "lokr_w1", "")
    block = shapes["lokr_w2"] if "lokr_w2" in shapes else _product_shape(shapes, "lokr_w2", "lokr_t2")
    return rows * block[0], columns * block[1], *block[2:]


def is_old_glora(shapes: dict[str, Shape]) -> bool:
    """Whether each pair's first factor is the one that goes down, as in old versions of LyCORIS."""
    a1, a2, b1, b2 = (shapes[role] for role in _GLORA)
    return a1[0] == a2[1] == b1[0] == b2[1] and (a1[1] != a2[0] or a2[0] != b1[1] or b1[1] != b2[0] or a2[0] >= a2[1])


def _glora_shape(shapes: dict[str, Shape]) -> Shape:
    a1, a2, b1, b2 = (flat(shapes[role]) for role in _GLORA)
    if is_old_glora(shapes):
        _require(a2[1] == a1[0] and b2[1] == b1[0] and a2[0] == a1[1] == b1[1])
        return b2[0], b1[1]
    _require(a1[1] == a2[0] and b1[1] == b2[0] and a1[0] == a2[1] and b2[1] % a2[1] == 0)
    return b1[0], b2[1]


def _oft_shape(shapes: dict[str, Shape]) -> Shape:
    *stages, count, size, width = shapes["oft_blocks"]
    _require(size == width and len(stages) < 2 and math.prod(shapes.get("rescale", ())) in (1, count * size))
    _require(not stages or (size % 2 == 0 and 0 < stages[0] < 32 and count % (1 << stages[0] - 1) == 0))
    return (count * size,)


_SHAPE_OF = {"lora": _lora_shape, "loha": _loha_shape, "lokr": _lokr_shape, "glora": _glora_shape, "oft": _oft_shape}
