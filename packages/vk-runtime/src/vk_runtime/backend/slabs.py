"""Keeps the arithmetic on the GPU when a tensor is too large for a kernel to reach.

Such a tensor lies in RAM, or has more elements than a kernel can count. An operator that treats each row alone, as a
linear layer or an activation does, takes it a slab of rows at a time. Any other can still have the views of it that
are small enough, such as q, k and v of a fused projection, as copies.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.core import plan
from ..kernels.core.view import stride_order
from . import devices, private
from .private import Operator
from .tensors import is_ours, is_oversized
from .transfer import copy

REASONS = ("a tensor passes the driver's largest allocation", "a tensor passes 2^31 elements")
_SLAB_BYTES = 256 << 20
_ALONG_LAST_DIMENSION = ("linear", "mm")
_NORMS = ("layer_norm", "rms_norm")


class _State(threading.local):
    operator: Operator | None = None
    """The one that is being run in parts. If a part is still too large, cutting it again would not help."""


_state = _State()


def on_gpu(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The operator's result, or NotImplemented where only the CPU can give it."""
    operands = [value for value in private.leaves((args, kwargs)) if isinstance(value, Tensor) and is_ours(value)]
    if not operands or _state.operator is operator:
        return NotImplemented
    largest = devices.gpu(operands[0].device).device.adapter.max_allocation
    rows = _rows(operator, args, operands)
    sliced = {id(tensor) for tensor in rows[2]} if rows else set()
    copied = [tensor for tensor in operands if id(tensor) not in sliced and _is_out_of_reach(tensor)]
    if any(tensor.nbytes > largest or tensor.numel() > plan.LARGEST_INDEX for tensor in copied):
        return NotImplemented
    outer, _state.operator = _state.operator, operator
    try:
        if rows:
            return _in_slabs(operator, args, kwargs, *rows, min(_SLAB_BYTES, largest // 4))
        return _on_copies(operator, args, kwargs) if copied else NotImplemented
    finally:
        _state.operator = outer


def _is_out_of_reach(tensor: Tensor) -> bool:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(tensor.numel()) and (is_oversized(tensor) or extent > plan.LARGEST_INDEX)


def _rows(operator: Operator, args: Sequence[Any], operands: list[Tensor]) -> tuple[int, int, list[Tensor]] | None:
    """The dimension to cut, counted from the end; its size; and the operands that have it."""
    name, schema = operator.name().partition("::")[2], private.schema(operator)
    if name in (*_ALONG_LAST_DIMENSION, *_NORMS) and not any(value is args[0] for value in args[1:]):
        operands, whole = [args[0]], len(args[1]) if name in _NORMS else 1
    elif torch.Tag.pointwise in operator.tags and len(schema.returns) == 1:
        if any(parameter.is_out for parameter in schema.arguments):
            return None
        whole = 0
    else:
        return None
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in operands))
    size, dim = max(((shape[dim], dim) for dim in range(-len(shape), -whole)), default=(0, 0))
    cut = [tensor for tensor in operands if tensor.dim() >= -dim and tensor.shape[dim] == size]
    return (dim, size, cut) if size > 1 else None


def _in_slabs(
    operator: Operator, args: Any, kwargs: Any, dim: int, size: int, cut: list[Tensor], slab_bytes: int
) -> Tensor:
    def run(start: int, count: int) -> Tensor:
        slabs = {id(tensor): tensor.narrow(dim, start, count) for tensor in cut}
        return _on_copies(operator, *private.map_tensors(lambda tensor: slabs.get(id(tensor), tensor), (args, kwargs)))

    first = run(0, 1)  # which shows the result's dtype, layout and size
    if _written(operator, args, kwargs):
        result, out = args[0], None
    else:
        shape = list(first.shape)
        shape[dim] = size
        order = range(first.dim()) if first.is_contiguous() else stride_order(first.stride())
        result = out = torch.empty_permuted(shape, list(order), dtype=first.dtype, device=first.device)
        copy(out.narrow(dim, 0, 1), first)
    rows = [first, *(tensor.narrow(dim, 0, 1) for tensor in cut)]
    step = max(1, min(min(slab_bytes // row.nbytes, plan.LARGEST_INDEX // row.numel()) for row in rows))
    step = math.ceil((size - 1) / math.ceil((size - 1) / step))  # of equal sizes, so that they share a plan
    for start in range(1, size, step):
        slab = run(start, count := min(step, size - start))
        if out is not None:
            copy(out.narrow(dim, start, count), slab)
    return result


def _on_copies(operator: Operator, args: Any, kwargs: Any) -> Any:
    """Runs the operator on dense copies of what is out of reach, and writes back those that it changes."""
    found = [value for value in private.leaves((args, kwargs)) if isinstance(value, Tensor) and is_ours(value)]
    originals = {id(tensor): tensor for tensor in found if _is_out_of_reach(tensor)}
    copies = {key: copy(tensor.new_empty(tensor.shape), tensor) for key, tensor in originals.items()}
    given, named = private.map_tensors(lambda tensor: copies.get(id(tensor), tensor), (list(args), dict(kwargs)))
    # A number that was wrapped in a tensor arrives as a number again, which only the packet can match.
    results = operator.overloadpacket(*given, **named)
    for tensor in _written(operator, args, kwargs):
        if id(tensor) in copies:
            copy(tensor, copies[id(tensor)])
    returned = {id(copies[key]): tensor for key, tensor in originals.items()}
    return private.map_tensors(lambda result: returned.get(id(result), result), results)


def _written(operator: Operator, args: Any, kwargs: Any) -> list[Tensor]:
    parameters = private.schema(operator).arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | dict(kwargs)
    names = [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    return [value for name in names for value in private.leaves(given.get(name)) if isinstance(value, Tensor)]
