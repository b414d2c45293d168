"""Operators that number the true elements of a mask. Where the result's size depends on it, they wait for the GPU."""

import torch
from torch import Tensor

from ...kernels.core.notation import compute
from ...kernels.core.plan import Plan
from ...kernels.core.storage import Arithmetic
from ...kernels.core.view import View, dense_strides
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
        plan.map(out, compute(text, Arithmetic.INT, position=found.unsqueeze(1), stride=strides, size=sizes))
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


@implements(aten.repeat_interleave.Tensor)
def repeated_positions(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    """Each position counts the runs that have ended before it."""
    require(repeats.dim() == 1 and repeats.dtype in (torch.int32, torch.int64) and not (repeats < 0).any())
    ends, total = repeats.cumsum(0), int(repeats.sum())
    require(output_size in (None, total))
    ended = repeats.new_zeros(total + 1).index_add_(0, ends, torch.ones_like(repeats))
    return ended[:total].cumsum(0, dtype=repeats.dtype)
