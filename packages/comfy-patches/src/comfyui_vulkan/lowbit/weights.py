"""ComfyUI's weights, plain or in one of comfy-kitchen's layouts, as `qlinear_op` takes them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from comfy_kitchen import tensor as kitchen
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from comfyui_vulkan.lowbit.gguf_tensor import GGUFLayout
from qlinear_op import Packed
from vk_runtime.kernels.core.storage import FLOATS

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_PLAIN = frozenset((*FP8, *FLOATS))
_ORDINARY = (torch.nn.Parameter, Tensor)

# From a layout's parameters: the format, then what follows `depth` in a Packed.
LAYOUTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    kitchen.TensorCoreFP8Layout: lambda p: ("plain", p.scale),
    kitchen.TensorWiseINT8Layout: lambda p: ("plain", p.scale, None, None, p.convrot * p.convrot_groupsize),
    kitchen.TensorCoreMXFP8Layout: lambda p: ("mxfp8", None, p.scale),
    kitchen.TensorCoreNVFP4Layout: lambda p: ("nvfp4", p.scale, p.block_scale),
    kitchen.TensorCoreConvRotW4A4Layout: lambda p: ("int4", p.scale, None, None, p.convrot_groupsize),
    kitchen.TensorCoreAWQW4A16Layout: lambda p: ("awq", None, p.scale, p.zeros),
    GGUFLayout: lambda p: (p.format,),
}


@functools.cache
def _describer(layout: str) -> Callable[[Any], tuple[Any, ...]] | None:
    return next((LAYOUTS[base] for base in kitchen.get_layout_class(layout).__mro__ if base in LAYOUTS), None)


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
    if not isinstance(weight, QuantizedTensor) or weight.dim() != 2 or not (describe := _describer(weight._layout_cls)):
        return None
    name, *rest = describe(weight.params)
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
