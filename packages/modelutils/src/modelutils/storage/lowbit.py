"""The quantisation guard: which tensors are low-bit, what travels with them, and which of them can be decoded."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError, some
from modelutils.maths import quantise
from modelutils.storage.source import Ref, Source, Spec, Tensors

FORMATS = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2", torch.int8: "int8_tensorwise"}
SETTINGS = Spec(torch.uint8, (32,))  # a `comfy_quant` of ours: JSON, padded so that later tensors stay aligned
LEGACY_MARKER = "scaled_fp8"
_LAYER_TABLE = "_quantization_metadata"
_COMPANIONS = (
    *("comfy_quant", "weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale", "weight_s_rel"),
    *("weight_s_channel", "weight_correction", "weight_codebook", "scale_weight", "scale_input"),
)
_STRAYS = 2  # this many low-bit matrices do not make a file quantised


def is_float(spec: Spec) -> bool:
    """Whether arithmetic on the stored values is meaningful."""
    return spec.dtype.is_floating_point and spec.dtype.itemsize > 1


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
    return found if len(found) > _STRAYS or any(companions(source, key) for key in found) else []


def refuse_quantised(refs: Collection[Ref]) -> None:
    for source in dict.fromkeys(ref.source for ref in refs):
        if found := quantised_keys(source, [ref.key for ref in refs if ref.source is source]):
            raise ModelUtilsError(
                f"{source.name} is quantised ({some(found)}); use the full-precision file, exclude those layers, "
                "or decode them first with `modelutils convert --dtype bf16`"
            )


def _json_table(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise ModelUtilsError(f"{what} is corrupt: {error}") from None


def _layer_table(source: Source) -> dict[str, Any]:
    """The quantised layers that the metadata lists, by the key of their weight."""
    table = _json_table(source.metadata.get(_LAYER_TABLE, "{}"), f"{_LAYER_TABLE} in {source.name}")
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


def settings_tensor(dtype: torch.dtype) -> Tensor:
    text = json.dumps({"format": FORMATS[dtype]}).ljust(SETTINGS.numel)
    return torch.tensor(list(text.encode()), dtype=SETTINGS.dtype)


@dataclass(frozen=True)
class Weight:
    """A stored weight whose values can be recovered: floating point, fp8 or int8."""

    ref: Ref
    scale: Ref | None = None
    rotation: int = 0  # the group size of ConvRot's Hadamard rotation

    @property
    def refs(self) -> list[Ref]:
        return [self.ref, self.scale] if self.scale else [self.ref]

    def decode(self, tensors: Tensors) -> Tensor:
        """Takes the weight out of `tensors`, as fp32."""
        values = tensors.pop(self.ref).float()
        if self.scale:
            values *= quantise.per_row(tensors[self.scale].float())
        return quantise.rotate(values, self.rotation)


class Decoder:
    """Tells how the weights of one file are stored."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._table = _layer_table(source)

    def find(self, key: str) -> Weight | None:
        """None for formats that can only be copied, such as the 4-bit and block-scaled ones."""
        ref = Ref(self.source, key)
        if is_float(ref.spec):
            return Weight(ref)
        extras = {name.rpartition(".")[2]: Ref(self.source, name) for name in companions(self.source, key)}
        settings = self._table.get(key) or self._read_settings(extras.get("comfy_quant"))
        scale = extras.get("weight_scale") or extras.get("scale_weight")
        expected = FORMATS.get(ref.spec.dtype)
        if expected is None or settings.get("format", expected) != expected:
            return None
        if scale is None:
            return None if ref.spec.dtype == torch.int8 else Weight(ref)
        per_row = len(ref.spec.shape) == 2 and scale.spec.shape in {ref.spec.shape[:1], (ref.spec.shape[0], 1)}
        if not is_float(scale.spec) or not (scale.spec.numel == 1 or per_row):
            return None
        settings = {**settings.get("params", {}), **settings}
        return Weight(ref, scale, settings.get("convrot_groupsize", 256) if settings.get("convrot") else 0)

    def require(self, key: str) -> Weight:
        if weight := self.find(key):
            return weight
        raise ModelUtilsError(
            f"{key} in {self.source.name} is stored in a format that cannot be decoded (only fp8 and int8 with one "
            "scale per tensor or row can); use the full-precision file"
        )

    def _read_settings(self, ref: Ref | None) -> dict[str, Any]:
        if ref is None:
            return {}
        text = self.source.read([ref.key])[ref.key].numpy().tobytes()
        self.source.release([ref.key])
        return _json_table(text, str(ref))
