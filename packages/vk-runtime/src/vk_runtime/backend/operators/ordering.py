"""Cumulative sums, sorting, and searches."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.core.plan import Plan
from ...kernels.core.view import Unsupported, View
from ...kernels.reduction.reduce import PRODUCT, SUM, accumulator, reduce
from ...kernels.reduction.scan import scan
from ...kernels.reduction.sort import sort
from ..planning import planned
from ..private import Operator
from ..registry import aten, implements, plans
from .gathering import at_least_1d
from .overloads import plans_each
from .rehearsal import rehearse, require


@plans_each("cumsum", "cumprod")
def cumulative(operator: Operator, plan: Plan, source: View, dim: int, *, dtype: torch.dtype | None = None) -> View:
    out = plan.empty(source.shape, rehearse(operator, source, dim, dtype=dtype).dtype)
    combination = SUM if operator is aten.cumsum.default else PRODUCT
    if out.dtype.is_complex and combination is PRODUCT:
        raise Unsupported(f"no kernel for {out.dtype}")
    scan(plan, at_least_1d(source), source.dim(dim), combination, at_least_1d(out))
    return out


def _sorted(plan: Plan, source: View, dim: int, descending: bool, count: int | None = None) -> tuple[View, View]:
    dim = source.dim(dim)
    shape = [size if other != dim or count is None else count for other, size in enumerate(source.shape)]
    results = plan.empty(shape, source.dtype), plan.empty(shape, torch.int64)
    rows, values, origins = (at_least_1d(view).move(dim, -1) for view in (source, *results))
    sort(plan, rows, descending, values, origins)
    return results


@plans(aten.sort.stable)
def stable_sort(plan: Plan, source: View, *, dim: int = -1, descending: bool = False, **_: Any) -> tuple[View, View]:
    return _sorted(plan, source, dim, descending)


@plans(aten.topk.default)
def topk(plan: Plan, source: View, k: int, dim: int = -1, largest: bool = True, *_: Any) -> tuple[View, View]:
    require(0 <= k <= at_least_1d(source).shape[source.dim(dim)] and source.dtype != torch.bool)
    return _sorted(plan, source, dim, largest, k)


@implements(aten.kthvalue.default)
def kthvalue(tensor: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    require(tensor.dim() and 1 <= k <= tensor.size(dim))
    found = [result.narrow(dim, k - 1, 1).contiguous() for result in tensor.topk(k, dim, largest=False)]
    return tuple(result if keepdim else result.squeeze(dim) for result in found)


@implements(aten.median.dim)
def median_along(tensor: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """The lower of two middle values; or the first NaN, if there is one."""
    require(tensor.dim() and tensor.size(dim))
    middle, largest = kthvalue(tensor, (tensor.size(dim) + 1) // 2, dim, keepdim), tensor.max(dim, keepdim)
    return tuple(torch.where(largest.values.isnan(), *pair) for pair in zip(largest, middle, strict=True))


@implements(aten.median.default)
def median(tensor: Tensor) -> Tensor:
    return median_along(tensor.reshape(-1), 0)[0]


@planned
def _matches(plan: Plan, values: View, table: View, test: str, dtype: torch.dtype) -> View:
    """For each value `y`, counts the entries `x` along the table's last dimension that pass the test."""
    common = torch.promote_types(values.dtype, table.dtype)
    require(not common.is_complex and (table.rank == 1 or table.shape[:-1] == values.shape[:-1]) and table.rank)
    pairs = (table.unsqueeze(-2) if table.rank > 1 else table).expand((*values.shape, table.shape[-1]))
    counts = reduce(plan, pairs, [values.rank], SUM, accumulator(common), test, values.unsqueeze(-1))
    return plan.elementwise(plan.empty(values.shape, dtype), counts.select(-1, 0))


@implements(aten.searchsorted.Tensor)
def searchsorted(
    table: Tensor, values: Tensor, *, out_int32: bool = False, right: bool = False, side: str | None = None, **_: Any
) -> Tensor:
    """Counting needs no `sorter`."""
    require(side in (None, "right") or (side == "left" and not right))
    test = "not (x > y)" if right or side == "right" else "not (x >= y)"
    return _matches(values.to(table.device), table, test, torch.int32 if out_int32 else torch.int64)


@implements(aten.bucketize.Tensor)
def bucketize(values: Tensor, boundaries: Tensor, **options: Any) -> Tensor:
    require(boundaries.dim() == 1)
    return searchsorted(boundaries, values, **options)


@implements(aten.isin.Tensor_Tensor)
def isin(values: Tensor, table: Tensor, *, invert: bool = False, **_: Any) -> Tensor:
    found = _matches(values, table.to(values.device).reshape(-1), "x == y", torch.bool)
    return ~found if invert else found
