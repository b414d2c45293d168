"""Works out which weight each patch means, however its root is spelt, with or without the model at hand."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.lora import alpha
from modelutils.lora.diffusers import Place, in_wan, is_unet_block, rewrite, squash, translations
from modelutils.lora.keys import Lora, Patch, Shape, flat
from modelutils.lora.layout import CLIPS, DIFFUSION, HUNYUAN, OTHER_TEXT, Layout, Parameter, Target
from modelutils.maths.dora import comfyui_dora, peft_dora
from modelutils.maths.slabs import LowRank, Matrix, dense, fit
from modelutils.storage.source import Tensors

_TEXT_ROOT = re.compile(
    r"(?:lora_(?P<prior>prior_)?te(?P<kohya>\d?)_|text_encoder(?:_(?P<diffusers>\d))?\."
    r"|text_encoders\.(?:(?P<encoder>\w+?)\.)?transformer\.)(?P<layer>.*)",
    re.DOTALL,
)
_PLAIN_PREFIX = r"(?:unet\.)?(?:base_model\.model\.)?"
_DIFFUSION_PREFIX = re.compile(
    rf"lora_(?:prior_)?unet_|lora_transformer_|lycoris_|(?:model\.)?diffusion_model\.|transformer\.|{_PLAIN_PREFIX}"
)
_KOHYA_BLOCKS = re.compile(rf"{_PLAIN_PREFIX}((input|output|double|single|joint)_blocks|middle_block)\.")
# Hunyuan3D has `blocks.N.attn1.to_q` of its own, but under ComfyUI's prefixes.
_DIFFUSERS_WAN = re.compile(rf"(transformer\.|{_PLAIN_PREFIX})blocks\.\d+\.attn[12]\.|.*blocks[._]\d+[._]ffn[._]net")
_FAMILIES = {  # by ComfyUI's names for the layers in their blocks
    "SD 1.5 or SDXL": r"(input|output)_blocks_|middle_block_",
    "Flux or its kin": r"(double|single)_blocks_",
    "SD3": r"joint_blocks_",
    "AuraFlow": r"(double|single)_layers_",
    "Z-Image or Lumina": r"(layers|(context|noise)_refiner)_\d+_(attention|feed_forward|adaLN)",
    "Wan": r"(vace_)?blocks_\d+_((self|cross)_attn_[qkvo]$|ffn_)",
    "Krea 2 or PixArt": r"blocks_\d+_(attn_(w[qkvo]|qkv|proj)|cross_attn_(q|kv)_linear)$",
    "Qwen-Image, LTX-Video or another of Diffusers' kind": r"transformer_blocks_",
}


@dataclass(frozen=True)
class Member:
    """A patch of one of the inputs, and where it goes."""

    input: int
    patch: Patch
    target: Target
    root: str  # a spelling of the patch's own root that ComfyUI loads
    start: int | None = None  # first row, if it covers only part of the target
    swapped: bool = False
    parameter: Parameter | None = None  # in the base model

    @property
    def in_text_encoder(self) -> bool:
        return self.target[0] != DIFFUSION

    @property
    def whole(self) -> bool:
        return self.start is None and not self.swapped

    @property
    def best_root(self) -> str:
        """The base model's own name for the layer, if the patch can go by it."""
        return self.parameter.root if self.parameter and self.whole else self.root

    @property
    def names(self) -> list[str]:
        """What a rule may call it."""
        in_model = [self.parameter.root, self.parameter.key] if self.parameter else []
        return [self.patch.root, *self.target[:2], *in_model]

    @property
    def keys(self) -> list[str]:
        return [ref.key for ref in self.patch.parts.values()]

    def fits(self, shape: Shape) -> bool:
        (rows, *columns), (room, *expected) = flat(self.patch.shape), flat(shape)
        fits = rows == room if self.start is None else self.start + rows <= room
        if self.patch.grows and self.whole and len(shape) == len(self.patch.shape):
            fits = all(old <= new for old, new in zip(shape, self.patch.shape, strict=True))
            fits, columns = fits and shape[2:] == self.patch.shape[2:], expected
        magnitude = self.patch.parts.get("dora_scale")
        if magnitude and magnitude.spec.shape[0] != rows:
            fits = fits and shape[1:2] == (magnitude.spec.numel,)
        if self.patch.kind == "glora":
            inputs = max(self.patch.parts["a1"].spec.shape[:2])
            fits = fits and (inputs,) in (shape[1:2], tuple(expected))
        return fits and (columns == expected or (self.patch.kind == "oft" and bool(expected)))

    def require_fit(self, shape: Shape, owner: str) -> None:
        if not self.fits(shape):
            raise ModelUtilsError(
                f"{self.patch.name} in {self.patch.source.name} has shape {list(self.patch.shape)}, which does not "
                f"fit {list(shape)} in {owner}; they were made for different models"
            )

    def delta(self, tensors: Tensors, strength: float) -> Matrix:
        """Its change to its own rows of the target."""
        change = alpha.delta(self.patch, tensors, strength)
        if not self.swapped:
            return change
        if isinstance(change, LowRank):
            return LowRank(change.up.roll(len(change.up) // 2, 0), change.down)
        return change.roll(len(change) // 2, 0)

    def spread(self, tensors: Tensors, strength: float, shape: Shape) -> Matrix:
        """Its change to the whole of a target of this shape."""
        change, (rows, *columns) = self.delta(tensors, strength), flat(shape)

        def placed(part: Tensor, *width: int) -> Tensor:
            above = [part.new_zeros(self.start, *part.shape[1:])] if self.start else []
            return fit(torch.cat([*above, part]) if above else part, (rows, *width))

        if isinstance(change, LowRank):
            return LowRank(placed(change.up, len(change.down)), fit(change.down, (len(change.down), *columns)))
        return placed(change, *columns)

    def apply(self, weight: Tensor, tensors: Tensors, strength: float) -> None:
        """Patches an fp32 weight in place, as ComfyUI's LoRA loader does. It must have grown already, if it is to."""
        rows, *columns = flat(self.patch.shape)
        weight = torch.atleast_1d(weight)[self.start or 0 :][:rows]
        if columns:  # another patch may have widened it
            weight = weight[:, : columns[0] // math.prod(weight.shape[2:])]
        magnitudes = self.patch.magnitudes
        if self.patch.reads_weight:
            change: Matrix = alpha.delta_to(weight, self.patch, tensors, strength) * (1.0 if magnitudes else strength)
        else:
            change = self.delta(tensors, 1.0 if self.patch.needs_base else strength)
        if magnitudes:
            ((role, ref),) = magnitudes.items()
            lengths = tensors[ref].float()
            lengths = lengths.roll(len(lengths) // 2, 0) if self.swapped and role == "magnitude" else lengths
            dora = comfyui_dora if role == "dora_scale" else peft_dora
            weight.lerp_(dora(weight, dense(change).reshape(weight.shape), lengths), strength)
        elif self.patch.kind == "set":
            weight.copy_(dense(change).reshape(weight.shape))
        elif isinstance(change, LowRank) and weight.ndim > 1 and weight.is_contiguous():
            weight.flatten(1).addmm_(change.up, change.down)
        else:
            weight += dense(change).reshape(weight.shape)


def locate(loras: Sequence[Lora], layout: Layout | None = None) -> list[Member]:
    """Every patch of every input, in order. Patches that mean one weight get one target.

    A name is looked up in the base model. Failing that, a Diffusers name takes ComfyUI's name for the layer if
    another patch uses it, and otherwise stands for itself.
    """
    index, depth = (layout.index, layout.resnets_per_level) if layout else ({}, 2)
    readings = []
    for number, lora in enumerate(loras):
        traits = _Traits.of(lora, layout)
        readings += [list(_readings(number, patch, traits, depth)) for patch in lora.patches]
    spelt_out = {literal.target for literal, *_ in readings}
    members = []
    for literal, *others in readings:
        if found := next((member for member in (literal, *others) if member.target in index), None):
            members.append(replace(found, parameter=index[found.target], target=index[found.target].target))
        else:
            members.append(next((other for other in others if other.target in spelt_out), literal))
    return members


def require_one_family(loras: Sequence[Lora]) -> None:
    """LoRAs for different models share no layer, so nothing else would show that their sum is of use to neither."""
    known: list[tuple[Lora, list[str]]] = []
    for lora in loras:
        traits = _Traits.of(lora, None)
        readings = (member for patch in lora.patches for member in _readings(0, patch, traits, 2))
        layers = {member.target[1] for member in readings if not member.in_text_encoder}
        families = [name for name, blocks in _FAMILIES.items() if any(re.match(blocks, layer) for layer in layers)]
        for other, theirs in known:
            if families and theirs and not set(families) & set(theirs):
                raise ModelUtilsError(
                    f"{other.source.name} is for {theirs[0]} and {lora.source.name} is for {families[0]}; "
                    "LoRAs for different models cannot be merged"
                )
        known.append((lora, families))


def by_target(members: Sequence[Member]) -> dict[Target, list[Member]]:
    groups: dict[Target, list[Member]] = defaultdict(list)
    seen: dict[object, Member] = {}
    for member in members:
        other = seen.setdefault(
            (member.input, member.target, member.start, member.swapped, member.patch.shape[:1]), member
        )
        if other is not member:  # ComfyUI would use one of the two, by the order of its own tables
            raise ModelUtilsError(
                f"{member.patch.source.name} patches one layer under two names, {other.patch.name} and "
                f"{member.patch.name}; discard one of them"
            )
        groups[member.target].append(member)
    return groups


@dataclass(frozen=True)
class _Traits:
    """What the rest of a file tells about any one of its roots."""

    first_encoder: tuple[str, ...]  # what `lora_te_` and the like may mean
    takes_kohya_roots: bool  # ComfyUI loads every layer of this family as `lora_unet_...`
    wan_in_diffusers_names: bool

    @staticmethod
    def of(lora: Lora, layout: Layout | None) -> "_Traits":
        roots = [patch.root for patch in lora.patches]
        two = any(root.startswith(("lora_te2_text", "text_encoder_2.text", "text_encoders.clip_g.")) for root in roots)
        lone_g = not two and not (layout and "clip_l" in layout.components)
        kohya = any(_KOHYA_BLOCKS.match(root) or is_unet_block(_diffusion_layer(root)) for root in roots)
        wan = any(map(_DIFFUSERS_WAN.match, roots))
        return _Traits(("clip_l", "clip_h", "clip_g") if lone_g else ("clip_l", "clip_h"), kohya, wan)


def _diffusion_layer(root: str) -> str:
    layer = squash(_DIFFUSION_PREFIX.sub("", root, count=1))
    return re.sub(r"processor_(to_[qkv]|to_out)$", lambda found: found[1] + "_0" * (found[1] == "to_out"), layer)


def _readings(number: int, patch: Patch, traits: _Traits, depth: int) -> Iterator[Member]:
    """The literal reading of a root, then the others that it may have."""

    def member(component: str, place: Place, root: str) -> Member:
        start = None if place.start is None else round(place.start * flat(patch.shape)[0])
        return Member(number, patch, (component, place.layer, patch.bias), root, start, place.swapped)

    root = patch.root
    if text := _TEXT_ROOT.fullmatch(root):
        layer = squash(text["layer"])
        components: Sequence[str] = [OTHER_TEXT]
        if text["encoder"] in CLIPS:
            components = [text["encoder"]]
        elif layer.startswith(("text_model_", "text_projection")) and not text["encoder"]:
            second = text["prior"] or "2" in (text["kohya"], text["diffusers"])
            components = ["clip_g"] if second else traits.first_encoder
        elif root.startswith(("text_encoder.", "text_encoder_")):
            root = f"text_encoders.transformer.{text['layer']}"
        if components == [OTHER_TEXT] and layer.startswith("layers_"):
            layer = f"model_{layer}"
        yield from (member(component, Place(layer), root) for component in components)
        return
    layer = _diffusion_layer(root)
    prefix = root.removesuffix(_DIFFUSION_PREFIX.sub("", root, count=1))
    if traits.wan_in_diffusers_names:
        root = f"lora_unet_{in_wan(layer)}"
        yield from (member(DIFFUSION, Place(name), root) for name in (in_wan(layer), layer))
        return
    if traits.takes_kohya_roots and re.fullmatch(_PLAIN_PREFIX, prefix) and not layer.endswith("linear1_qkv"):
        root = f"lora_unet_{layer}"
    elif prefix == "base_model.model." and "transformer_blocks_" in layer:
        root = f"transformer.{root.removeprefix(prefix)}"
    elif prefix == "model.diffusion_model.":
        root = root.removeprefix("model.")
    places = [Place(layer), *translations(layer, depth, patch.shape), Place(f"decoder_{layer}")]  # the last: ACE-Step
    if (renamed := squash(rewrite(layer, HUNYUAN))) != layer:
        places.append(Place(renamed))
    yield from (member(DIFFUSION, place, root) for place in places)
