"""The quantisation guard: which tensors are low-bit, what travels with them, and the format that each is in.

`qlinear_op` decodes the formats. It is imported only when a file needs it.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError, some
from modelutils.maths.slabs import row_runs, slabwise
from modelutils.storage.header import Spec
from modelutils.storage.source import Ref, Source, Tensors

PLAIN_FORMATS = {
    torch.float8_e4m3fn: "float8_e4m3fn",
    torch.float8_e5m2: "float8_e5m2",
    torch.int8: "int8_tensorwise",
}
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
LEGACY_MARKER = "scaled_fp8"
# Tensors that are no weights. Noise schedules and counters hold infinities in sound files.
_BOOKKEEPING = re.compile(
    rf"(.*\.)?{LEGACY_MARKER}|model_ema\.(decay|num_updates)|\w*alphas_cumprod\w*|posterior_\w+|betas"
)
_LAYER_TABLE = "_quantization_metadata"
_COMPANIONS = (
    *("comfy_quant", "weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale", "weight_s_rel"),
    *("weight_s_channel", "weight_correction", "weight_codebook", "scale_weight", "scale_input"),
)
_STRAYS = 2  # this many low-bit matrices do not make a file quantised


def is_float(spec: Spec) -> bool:
    """Whether arithmetic on the stored values is meaningful."""
    return spec.dtype.is_floating_point and spec.dtype.itemsize > 1


def is_number(spec: Spec) -> bool:
    """Whether the values need only be widened for that, unless the tensor has a scale."""
    return is_float(spec) or spec.dtype in FP8


def is_low_bit(spec: Spec) -> bool:
    return spec.dtype.itemsize == 1 and spec.dtype != torch.bool


def companions(source: Source, key: str) -> list[str]:
    """The scales and settings of a weight. They are kept, renamed or dropped with it, and never cast."""
    if not key.endswith(".weight"):
        return []
    return [name for suffix in _COMPANIONS if (name := key.removesuffix("weight") + suffix) in source.specs]


def renamed(source: Source, key: str, name: str) -> dict[str, str]:
    """The new names of a tensor and of its companions."""
    layer = name.removesuffix(".weight")
    return {key: name} | {old: f"{layer}.{old.rpartition('.')[2]}" for old in companions(source, key)}


def bundles(source: Source) -> dict[str, list[str]]:
    """Each tensor that is not a companion, with the keys that travel together: itself, then its companions."""
    groups = {key: [key, *companions(source, key)] for key in source.specs}
    attached = {name for group in groups.values() for name in group[1:]}
    return {key: group for key, group in groups.items() if key not in attached}


def quantised_keys(source: Source, keys: Collection[str]) -> list[str]:
    """The quantised weights among `keys`. Tokenizer blobs, fp8 alphas and a stray matrix or two are not."""
    found = [key for key in keys if is_low_bit(source.specs[key]) and len(source.specs[key].shape) > 1]
    return found if len(found) > _STRAYS or any(companions(source, k) or k in source.blocks for k in found) else []


def refuse_quantised(refs: Collection[Ref]) -> None:
    """For tensors that cannot be decoded: copying a few is right, but copying a model's layers is no merge."""
    for source in dict.fromkeys(ref.source for ref in refs):
        if found := quantised_keys(source, [ref.key for ref in refs if ref.source is source]):
            raise ModelUtilsError(
                f"{source.name} is quantised in a format that cannot be decoded ({some(found)}); use the "
                "full-precision file, or exclude those layers"
            )


def json_table(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelUtilsError(f"{what} is corrupt: {error}") from None


def _layer_table(source: Source) -> dict[str, Any]:
    """The quantised layers that the metadata lists, by the key of their weight."""
    table = json_table(source.metadata.get(_LAYER_TABLE, "{}"), f"{_LAYER_TABLE} in {source.name}")
    wrapper = "model.diffusion_model."  # ComfyUI also looks these names up after removing it
    return {
        key if (key := f"{layer}.weight") in source.specs else wrapper + key: settings
        for layer, settings in table.get("layers", {}).items()
    }


def carry_metadata(source: Source, names: Mapping[str, str]) -> dict[str, str]:
    """The source's metadata for a file in which only the weights in `names` stay quantised, under those names."""
    metadata = {name: value for name, value in source.metadata.items() if name != _LAYER_TABLE}
    layers = {names[key].removesuffix(".weight"): value for key, value in _layer_table(source).items() if key in names}
    if layers:
        metadata[_LAYER_TABLE] = json.dumps(json.loads(source.metadata[_LAYER_TABLE]) | {"layers": layers})
    return metadata


def settings_bytes(dtype: torch.dtype, rotation: int) -> bytes:
    """A `comfy_quant`: JSON, padded so that later tensors stay aligned."""
    rotated = {"convrot": True, "convrot_groupsize": rotation} if rotation else {}
    text = json.dumps({"format": PLAIN_FORMATS[dtype], **rotated})
    return (text + " " * (-len(text) % 8)).encode()


def _unpack(data: Tensor, form: str, rows: int, depth: int, rotation: int, parts: Mapping[str, Any]) -> Tensor:
    """The fp32 matrix that `qlinear_op.Packed` describes by these fields."""
    from qlinear_op import Packed, reference

    return reference.dequantize(torch.float32, *Packed(data, form, rows, depth, rotation=rotation, **parts))


def rotate(matrix: Tensor, group: int) -> Tensor:
    """ConvRot's rotation of each `group` columns, which is its own inverse. A group of 0 means none.

    An fp32 matrix may be overwritten.
    """
    if not group:
        return matrix
    return slabwise(lambda rows: _unpack(rows, "plain", len(rows), rows.shape[1], group, {}), matrix, into=matrix)


@dataclass(frozen=True)
class Weight:
    """A stored tensor whose values can be recovered."""

    ref: Ref
    shape: tuple[int, ...]
    storage: str = ""  # the file's name for its format; nothing for ordinary floats
    format: str = "plain"  # this and the rest are fields of a `qlinear_op.Packed`
    parts: Mapping[str, Ref] = field(default_factory=dict)
    rotation: int = 0

    @property
    def refs(self) -> list[Ref]:
        return [self.ref, *self.parts.values()]

    @property
    def dtype(self) -> torch.dtype:
        """Its own, or the 16-bit type of its file."""
        if not self.storage:
            return self.ref.spec.dtype
        return torch.float16 if torch.float16 in self.ref.source.dtypes else torch.bfloat16

    def values(self, tensors: Tensors) -> Tensor:
        """The stored tensor itself if it holds ordinary floats, else a new one in fp32."""
        data = tensors[self.ref]
        if self.format == "plain" and not self.parts:
            return data.float() if self.storage else data
        values = self._unpacked(data, {name: tensors[ref] for name, ref in self.parts.items()})
        if not math.isfinite(values.sum().item()):
            raise ArithmeticError(f"{self.ref} decodes to NaN or infinity")
        return values.reshape(self.shape)

    def decode(self, tensors: Tensors) -> Tensor:
        """Takes the weight out of `tensors`, as fp32."""
        values = self.values(tensors).float()
        del tensors[self.ref]
        return values

    def check(self) -> None:
        """Raises ValueError unless the parts fit together, by their headers."""
        data, *parts = (torch.empty(ref.spec.shape, dtype=ref.spec.dtype, device="meta") for ref in self.refs)
        self._unpacked(data, dict(zip(self.parts, parts, strict=True)))

    def _unpacked(self, data: Tensor, parts: dict[str, Tensor]) -> Tensor:
        if "scale" in parts:
            parts["scale"] = parts["scale"].float().flatten()
        if "block_scale" in parts and parts["block_scale"].dtype == torch.uint8:
            parts["block_scale"] = parts["block_scale"].view(torch.float8_e4m3fn)
        if self.format == "plain":
            data = data if data.dtype != torch.uint8 else data.view(getattr(torch, self.storage))
            data = data.reshape(-1, math.prod(self.shape[1:]))
        shape = len(data), math.prod(self.shape) // len(data)
        if data.is_meta or self.format in ("mxfp8", "nvfp4"):  # whose scales lie in tiles, not in rows
            return _unpack(data, self.format, *shape, self.rotation, parts)
        values = torch.empty(shape, dtype=torch.float32, device=data.device)
        by_row = [name for name, part in parts.items() if name != "codebook" and len(part) == len(data)]
        for rows in row_runs(values):
            own = parts | {name: parts[name][rows] for name in by_row}
            values[rows] = _unpack(data[rows], self.format, len(data[rows]), shape[1], self.rotation, own)
        return values


class Decoder:
    """Tells how the weights of one file are stored."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._table = _layer_table(source)
        self._found: dict[str, Weight | None] = {}

    def find(self, key: str) -> Weight | None:
        """None for what can only be copied: integers, empty tensors and unknown formats."""
        if key not in self._found:
            self._found[key] = self._describe(Ref(self.source, key))
        return self._found[key]

    def require(self, key: str) -> Weight:
        if weight := self.find(key):
            return weight
        raise ModelUtilsError(
            f"{key} in {self.source.name} is stored in a format that cannot be decoded; use the full-precision file"
        )

    def shape(self, key: str) -> tuple[int, ...]:
        """Of the values, which differs from the header's for packed formats."""
        return weight.shape if (weight := self.find(key)) else self.source.specs[key].shape

    def _describe(self, ref: Ref) -> Weight | None:
        spec = ref.spec
        if not spec.numel or _BOOKKEEPING.fullmatch(ref.key):
            return None
        if is_float(spec):
            return Weight(ref, spec.shape)
        extras = {name.rpartition(".")[2]: Ref(self.source, name) for name in companions(self.source, ref.key)}
        settings = self._table.get(ref.key) or self._read_settings(extras.get("comfy_quant"))
        try:
            if blocks := self.source.blocks.get(ref.key):
                weight: Weight | None = Weight(ref, blocks[1], blocks[0], blocks[0])
            else:
                settings = {**settings.get("params", {}), **settings}
                weight = _stored_as(settings.get("format", PLAIN_FORMATS.get(spec.dtype, "")), ref, extras, settings)
            if weight and (weight.parts or blocks):
                weight.check()
        except (KeyError, ValueError, TypeError, AttributeError):  # a part is missing or misshapen, or a setting is
            return None
        return weight

    def _read_settings(self, ref: Ref | None) -> dict[str, Any]:
        if ref is None:
            return {}
        text = self.source.read([ref.key])[ref.key].reshape(-1).view(torch.uint8).numpy().tobytes()
        self.source.release([ref.key])
        return json_table(text, str(ref))


def _stored_as(name: str, ref: Ref, extras: Mapping[str, Ref], settings: Mapping[str, Any]) -> Weight | None:
    """Where ComfyUI's formats keep the parts of a `qlinear_op.Packed`."""
    dtype, group = ref.spec.dtype, int(settings.get("convrot_groupsize", 256))
    scale = extras.get("weight_scale") or extras.get("scale_weight")
    if not is_low_bit(ref.spec) or "pre_quant_scale" in extras:
        return None
    if name in PLAIN_FORMATS.values():
        as_bytes = dtype == torch.uint8 and name.startswith("float8") and scale
        if name != PLAIN_FORMATS.get(dtype) and not as_bytes:
            return None
        if scale is None:
            return Weight(ref, ref.spec.shape, name) if dtype in FP8 else None
        return Weight(ref, ref.spec.shape, name, "plain", {"scale": scale}, group if settings.get("convrot") else 0)
    rows, width = ref.spec.shape
    if name == "mxfp8":
        return Weight(ref, (rows, width), name, name, {"block_scale": extras["weight_scale"]})
    if name == "nvfp4":
        parts = {"scale": extras["weight_scale_2"], "block_scale": extras["weight_scale"]}
        return Weight(ref, (rows, 2 * width), name, name, parts)
    if name == "convrot_w4a4":
        return Weight(ref, (rows, 2 * width), name, "int4", {"scale": extras["weight_scale"]}, group)
    if name == "asym_w4a8_int8" and "weight_correction" not in extras:
        parts = {"scale": extras["weight_s_channel"], "block_scale": extras["weight_s_rel"]}
        parts |= {"codebook": extras["weight_codebook"]} if "weight_codebook" in extras else {}
        depth = parts["block_scale"].spec.numel // rows * int(settings.get("group_size", 16))
        return Weight(ref, (rows, depth), name, f"w{8 * width // max(depth, 1)}a8", parts, group)
    return None
