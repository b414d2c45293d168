"""`torch.ops.qlinear`, and the functions that call it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vk_runtime.extension import Operator, Unsupported, below_autograd, on_cpu, planned

from . import autograd, reference
from .formats import FORMATS, Packed
from .kernels import planners

_WEIGHT = (
    "Tensor data, str format, int rows, int depth, Tensor? scale, Tensor? block_scale, Tensor? block_zero, "
    "int rotation, Tensor? codebook=None"
)
_library = torch.library.Library("qlinear", "DEF")
_library.define(f"linear(Tensor input, Tensor? bias, Tensor? down, Tensor? up, {_WEIGHT}) -> Tensor")
_library.define(f"dequantize(ScalarType dtype, {_WEIGHT}) -> Tensor")
_LINEAR, _DEQUANTIZE = torch.ops.qlinear.linear.default, torch.ops.qlinear.dequantize.default


def _on_device(operator: Operator, planner: Callable[..., Any]) -> Callable[..., Tensor]:
    run = planned(planner)

    def kernel(*args: Any, **options: Any) -> Tensor:
        try:
            return run(*args, **options)
        except Unsupported as refusal:
            reason = str(refusal)
        return on_cpu(operator, args, {}, reason)

    _library.impl(operator, kernel, "PrivateUse1")
    return kernel


def _needs_gradient(*values: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(value is not None and value.requires_grad for value in values)


def _differentiable(*args: Any) -> Tensor:
    if _needs_gradient(*args[:4]):
        return autograd.Linear.apply(*args)
    return below_autograd(_LINEAR, *args)


_linear_on_device = _on_device(_LINEAR, planners.linear)
_on_device(_DEQUANTIZE, planners.dequantize)
_library.impl(_LINEAR, reference.linear, "CompositeExplicitAutograd")
_library.impl(_DEQUANTIZE, reference.dequantize, "CompositeExplicitAutograd")
_library.impl(_LINEAR, _differentiable, "Autograd")
_library.impl(_DEQUANTIZE, lambda *args: below_autograd(_DEQUANTIZE, *args), "Autograd")


def linear(
    input: Tensor,
    weight: Packed[Tensor],
    bias: Tensor | None = None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    *,
    exact: bool = False,
) -> Tensor:
    """`input @ (weight + up @ down).T + bias`, in the input's dtype. `exact` rules out int8 arithmetic."""
    if input.device.type == "vk" and not _needs_gradient(input, bias, down, up):
        return _linear_on_device(input, bias, down, up, *weight, exact=exact)  # the dispatcher would only lead here
    return _LINEAR(input, bias, down, up, *weight)


def dequantize(weight: Packed[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    """A new [rows, depth] tensor, computed in fp32 and rounded once."""
    return _DEQUANTIZE(dtype, *weight)


def moved(weight: Packed[Tensor], device: torch.device | str) -> Packed[Tensor]:
    """The weight on another device, still packed."""
    return Packed._make(part.to(device) if isinstance(part, Tensor) else part for part in weight)


def select_rows(weight: Packed[Tensor], indices: Tensor) -> Packed[Tensor]:
    """Some of a weight's rows, still packed: with dequantize(), an embedding lookup. `indices` has one dimension."""
    if FORMATS[weight.format].tiled_scales:
        return Packed(dequantize(weight).index_select(0, indices), "plain", len(indices), weight.depth)
    data, _, rows, _, scale, block_scale, block_zero, *_ = weight
    if scale is not None and scale.dim() and len(scale) == rows:
        scale = scale.index_select(0, indices)
    if block_scale is not None and block_zero is not None:
        block_scale, block_zero = block_scale.index_select(1, indices), block_zero.index_select(1, indices)
    elif block_scale is not None:
        block_scale = _rows(block_scale, indices)
    data = _rows(data, indices)
    return weight._replace(data=data, rows=len(indices), scale=scale, block_scale=block_scale, block_zero=block_zero)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """PyTorch cannot index fp8."""
    return (table.view(torch.uint8) if table.itemsize == 1 else table).index_select(0, indices).view(table.dtype)
