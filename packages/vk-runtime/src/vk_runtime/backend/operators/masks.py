"""Operators that number the true elements of a mask. Where the result's size depends on it, they wait for the GPU."""

import torch
from torch import Tensor

from ...kernels.core.notation import compute
from ...kernels.core.plan import Plan
from ...kernels.core.storage import Arithmetic
from ...kernels.core.view import Unsupported, View, dense_strides
from ...kernels.indexing.picks import Selection, positions, scatter
from ..planning import planned
from ..registry import aten, implements
from .rehearsal import require


def _places(mask: Tensor) -> Tensor:
    """For each true element in row-major order, how many come before it. Elsewhere -1."""
    mask = mask.reshape(-1)
    return mask.cumsum(0, dtype=torch.int32) * mask - 1


@planned
def _coordinates(plan: Plan, places: View, count: int, shape: list[int]) -> View:
    found, out = plan.empty((count,), torch.int32), plan.empty((count, len(shape)), torch.int64)
    if out.count:
        scatter(plan, Selection.along(found, {0: places}, places.shape, pads=True), positions(plan, places.count))
        strides, sizes = (
            plan.table(torch.tensor(row, dtype=torch.int32, device="cpu")) for row in (dense_strides(shape), shape)
        )
        text = "fmod(position / stride, size)"
        plan.elementwise(out, compute(text, Arithmetic.INT, position=found.unsqueeze(1), stride=strides, size=sizes))
    return out


@implements(aten.nonzero.default)
def nonzero(tensor: Tensor) -> Tensor:
    places = _places(tensor.bool())
    return _coordinates(places, int(places.max()) + 1 if tensor.numel() else 0, list(tensor.shape))


@implements(aten.masked_select.default)
def masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    require(mask.dtype == torch.bool)
    tensor, mask = torch.broadcast_tensors(torch.atleast_1d(tensor), mask)
    return tensor[mask]


@implements(aten.masked_scatter_.default)
def masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require(mask.dtype == torch.bool and source.dtype == tensor.dtype and source.numel())
    mask = mask.expand(tensor.shape)
    taken = source.reshape(-1).index_select(0, _places(mask).clamp(min=0))
    return tensor.copy_(torch.where(mask, taken.view(tensor.shape), tensor))


@implements(aten.unique_consecutive.default)
def unique_consecutive(
    tensor: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if dim is not None or not tensor.numel() or tensor.is_complex():
        raise Unsupported("not a run of real numbers")
    flat, nothing = tensor.reshape(-1), tensor.new_empty(0, dtype=torch.int64)
    begins = torch.cat([flat.new_ones(1, dtype=torch.bool), flat[1:] != flat[:-1]])
    starts = begins.nonzero()[:, 0]
    inverse = (begins.cumsum(0) - 1).view(tensor.shape) if return_inverse else nothing
    counts = starts.diff(append=starts.new_full((1,), len(flat))) if return_counts else nothing.clone()
    return flat[starts], inverse, counts


@implements(aten._unique2.default)
def unique(
    tensor: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    ordered, origins = tensor.reshape(-1).sort()
    values, inverse, counts = unique_consecutive(ordered, return_inverse, return_counts)
    if return_inverse:
        inverse = torch.empty_like(inverse).index_copy_(0, origins, inverse).view(tensor.shape)
    return values, inverse, counts


@implements(aten.repeat_interleave.Tensor)
def repeated_positions(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    """Each position counts the runs that have ended before it."""
    require(repeats.dim() == 1 and repeats.dtype in (torch.int32, torch.int64) and not (repeats < 0).any())
    ends, total = repeats.cumsum(0), int(repeats.sum())
    require(output_size in (None, total))
    ended = repeats.new_zeros(total + 1).index_add_(0, ends, torch.ones_like(repeats))
    return ended[:total].cumsum(0, dtype=repeats.dtype)
