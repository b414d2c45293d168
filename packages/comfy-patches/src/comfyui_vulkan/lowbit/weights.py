"""ComfyUI's weights, plain or in one of comfy-kitchen's layouts, as `qlinear_op` takes them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from comfy_kitchen import tensor as kitchen
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from comfyui_vulkan.lowbit.gguf_tensor import GGUFLayout, is_gguf, sections
from qlinear_op import FORMATS, Packed
from qlinear_op.formats import FLOATS

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_PLAIN = frozenset((*FP8, *FLOATS))
_ORDINARY = (torch.nn.Parameter, Tensor)


class Layout(NamedTuple):
    describe: Callable[[Tensor, Any], tuple[Any, ...] | None]
    """From a tensor's data and parameters: the format, then what follows `depth` in a Packed."""
    fields: str = ""
    """The parameters, beside those of all layouts, that `describe` takes account of or that have no bearing on it."""


def _planes(data: Tensor, params: Any) -> tuple[Any, ...] | None:
    """W3A8 to W6A8, told apart by the width of a row."""
    if params.group_size % 8:
        return None
    name = f"w{8 * data.shape[1] // (params.scale.shape[1] * params.group_size)}a8"
    fields = (name, params.s_channel, params.scale, None, params.convrot_groupsize, params.codebook)
    return fields if name in FORMATS else None


_COMMON_FIELDS = ("scale", "orig_dtype", "orig_shape", "transposed")
# By name, as each version of comfy-kitchen has only some of them.
LAYOUTS = {
    "TensorCoreFP8Layout": Layout(lambda _, p: ("plain", p.scale)),
    "TensorWiseINT8Layout": Layout(
        lambda _, p: ("plain", p.scale, None, None, p.convrot * p.convrot_groupsize),
        "is_weight convrot convrot_groupsize",
    ),
    "TensorCoreMXFP8Layout": Layout(lambda _, p: ("mxfp8", None, p.scale)),
    "TensorCoreNVFP4Layout": Layout(lambda _, p: ("nvfp4", p.scale, p.block_scale), "block_scale"),
    "TensorCoreConvRotW4A4Layout": Layout(
        lambda _, p: ("int4", p.scale, None, None, p.convrot_groupsize),
        "convrot_groupsize quant_group_size linear_dtype",
    ),
    "TensorCoreAWQW4A16Layout": Layout(lambda _, p: ("awq", None, p.scale, p.zeros), "zeros group_size"),
    "AsymW4A8Int8Layout": Layout(_planes, "s_channel codebook group_size convrot_groupsize"),
    GGUFLayout.__name__: Layout(lambda _, p: p.sections[0][:1] if len(p.sections) == 1 else None, "sections"),
}


@functools.cache
def _layout(name: str, params: Any) -> tuple[Layout | None, list[dataclasses.Field[Any]]]:
    """That of the class which decodes the tensor, and the parameters that it does not know."""
    decoder = next(base for base in kitchen.get_layout_class(name).__mro__ if "dequantize" in vars(base))
    layout = LAYOUTS.get(decoder.__name__)
    known = {*_COMMON_FIELDS, *layout.fields.split()} if layout else set()
    return layout, [field for field in dataclasses.fields(params) if field.name not in known]


def _described(weight: QuantizedTensor) -> tuple[Any, ...] | None:
    """A parameter that is unknown here, such as a newer arrangement of the data, must have its default."""
    params = weight.params
    layout, unknown = _layout(weight._layout_cls, type(params))  # type: ignore[arg-type]
    if layout is None or any(getattr(params, field.name) is not field.default for field in unknown):
        return None
    return layout.describe(weight._qdata, params)


def is_low_bit(weight: Any) -> bool:
    return isinstance(weight, QuantizedTensor) or (type(weight) in _ORDINARY and weight.dtype in FP8)


def is_transposed(weight: QuantizedTensor) -> bool:
    return getattr(weight.params, "transposed", False)


def packed(weight: Any, transpose: bool = False) -> Packed[Tensor] | None:
    """A matrix or its transpose, without a copy. None for what only its own class can read."""
    if type(weight) in _ORDINARY:
        if weight.dim() != 2 or weight.dtype not in _PLAIN:
            return None
        return Packed(weight.T, "plain", *weight.T.shape) if transpose else Packed(weight, "plain", *weight.shape)
    if not isinstance(weight, QuantizedTensor) or weight.dim() != 2:
        return None
    if not (fields := _described(weight)):
        return None
    name, *rest = fields
    flipped = is_transposed(weight)
    rows, depth = reversed(weight.shape) if flipped else weight.shape
    stored = Packed(weight._qdata, name, rows, depth, *rest)
    if flipped == transpose:
        return stored
    if name != "plain" or stored.rotation:
        return None
    scale = stored.scale
    if scale is not None and scale.numel() > 1:
        scale = scale.reshape(1, -1) if len(scale) > 1 else scale.T
    return Packed(stored.data.T, name, depth, rows, scale)


def packed_sections(weight: Any) -> list[Packed[Tensor]]:
    """A matrix from top to bottom, in as many pieces as it has formats. Empty for what only its own class can read."""
    if is_gguf(weight):
        return sections(weight._qdata, weight.params)
    return [] if (whole := packed(weight)) is None else [whole]
