"""Operators that read through index tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.core.plan import Plan
from ...kernels.core.view import View
from ...kernels.indexing import picks
from ...kernels.indexing.picks import Pick, Selection
from ..planning import planned
from ..registry import aten, implements, plans
from .rehearsal import broadcast, require

INDICES = (torch.int64, torch.int32)


def at_least_1d(view: View) -> View:
    return view if view.rank else view.unsqueeze(0)


def slices(source: View, dim: int, index: View) -> Selection:
    """What index_select reads, and index_add and its kin write."""
    require(index.dtype in INDICES and index.rank <= 1)
    source, dim = at_least_1d(source), source.dim(dim)
    shape = (*source.shape[:dim], index.count, *source.shape[dim + 1 :])
    return Selection.along(source, {dim: picks.along(at_least_1d(index), dim, source.rank)}, shape)


def elements(source: View, dim: int, index: View) -> Selection:
    """What gather reads, and scatter writes."""
    source, dim, index = at_least_1d(source), source.dim(dim), at_least_1d(index)
    require(index.dtype in INDICES and index.rank == source.rank)
    require(all(other == dim or index.shape[other] <= size for other, size in enumerate(source.shape)))
    return Selection.along(source, {dim: index}, index.shape)


def subscripted(source: View, indices: Sequence[View | None]) -> Selection:
    """source[indices]. The indices' dimensions replace those that they index if these are adjacent, else lead."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(given and len(indices) <= source.rank and all(index.dtype in INDICES for index in given.values()))
    common = broadcast(*(index.shape for index in given.values()))
    require(0 in common or all(source.shape[dim] for dim in given))
    rest = source.permute([dim for dim in range(source.rank) if dim not in given])
    at = min(given) if max(given) - min(given) < len(given) else 0
    base = rest.strided(
        (*rest.shape[:at], *common, *rest.shape[at:]), (*rest.strides[:at], *[0] * len(common), *rest.strides[at:])
    )
    after = rest.rank - at

    def pick(dim: int, index: View) -> Pick:
        spread = index.strided(index.shape + (1,) * after, index.strides + (0,) * after)
        return Pick(spread, source.shape[dim], source.strides[dim])

    return Selection(base, [pick(dim, index) for dim, index in given.items()], wraps=True)


def integer_indices(tensor: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """On the tensor's device, with each mask replaced by the coordinates that it selects."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            found.append(index)
        elif index.shape != tensor.shape[len(found) : len(found) + index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(tensor.shape)} at index {len(found)}"
            )
        else:
            found += index.nonzero().unbind(1)
    return [None if index is None else index.to(tensor.device) for index in found]


def _gathered(plan: Plan, selection: Selection, shape: Sequence[int], model: View | None = None) -> View:
    out = plan.empty_like(model, shape) if model else plan.empty(shape, selection.base.dtype)
    picks.gather(plan, at_least_1d(out) if selection.base.rank else out, selection)
    return out


@plans(aten.index_select.default)
def index_select(plan: Plan, source: View, dim: int, index: View) -> View:
    require(isinstance(source, View) and isinstance(index, View) and (source.rank or index.count == 1))
    selection = slices(source, dim, index)
    return _gathered(plan, selection, selection.base.shape if source.rank else (), source)


@plans(aten.gather.default)
def gather(plan: Plan, source: View, dim: int, index: View, sparse_grad: bool = False) -> View:
    require(isinstance(source, View) and isinstance(index, View))
    if not index.count:
        return plan.empty(index.shape, source.dtype)
    return _gathered(plan, elements(source, dim, index), index.shape)


@plans(aten.embedding.default)
def embedding(plan: Plan, weight: View, indices: View, *_: object) -> View:
    require(isinstance(indices, View) and weight.rank == 2)
    selection = subscripted(weight, [indices])
    return _gathered(plan, Selection(selection.base, selection.picks), selection.base.shape)


@planned
def _index(plan: Plan, source: View, indices: list[View | None]) -> View:
    selection = subscripted(source, indices)
    return _gathered(plan, selection, selection.base.shape)


@implements(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(tensor: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if tensor.is_cpu:  # CUDA allows only a scalar index here, which it downloads too
        return aten.index.Tensor(tensor, [None if index is None else index.cpu() for index in indices])
    return _index(tensor, integer_indices(tensor, indices))


@plans(aten.take.default)
def take(plan: Plan, source: View, index: View) -> View:
    require(isinstance(index, View) and index.dtype == torch.int64)
    return _gathered(plan, subscripted(plan.reshape(source, [math.prod(source.shape)]), [index]), index.shape)
