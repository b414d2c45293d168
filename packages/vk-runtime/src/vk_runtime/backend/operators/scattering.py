"""Operators that write through index tensors. Each in-place form also serves the one that returns a copy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.core.notation import compute
from ...kernels.core.plan import Plan
from ...kernels.core.storage import Arithmetic, storage
from ...kernels.core.view import Unsupported, View
from ...kernels.indexing.picks import Selection, gather, scatter
from ...kernels.reduction.reduce import MAXIMUM, MINIMUM, PRODUCT, SUM, Combination, accumulator
from ..planning import planned
from ..private import Operator
from ..registry import aten, implements
from .gathering import at_least_1d, elements, integer_indices, slices, subscripted
from .overloads import by_name, is_in_place, plans_each
from .rehearsal import require, writable

_COMBINATIONS = {
    "add": SUM,
    "sum": SUM,
    "mean": SUM,
    "multiply": PRODUCT,
    "prod": PRODUCT,
    "amax": MAXIMUM,
    "amin": MINIMUM,
}


def _target(operator: Operator, plan: Plan, tensor: View) -> View:
    require(isinstance(tensor, View))
    return (
        writable(tensor)
        if is_in_place(operator)
        else plan.elementwise(plan.empty_like(tensor, order=tensor.order), tensor)
    )


def _filled(plan: Plan, value: complex, dtype: torch.dtype, shape: Sequence[int] = ()) -> View:
    if math.isinf(abs(value)) and not (dtype.is_floating_point or dtype.is_complex):
        limits = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        value = limits[value.real > 0]
    return plan.elementwise(plan.empty(shape, dtype), plan.scalar(value, storage(dtype).arithmetic))


def _long_extremum(
    plan: Plan, out: View, select: Callable[[View], Selection], values: View, which: Combination
) -> View:
    """With 32-bit atomics: first the high words, and then the low words of the values whose high word has won."""
    loser = plan.scalar(-(2**31) if which is MAXIMUM else 2**31 - 1, Arithmetic.LONG)

    def words(text: str, x: View, **more: Any) -> View:
        return plan.elementwise(plan.empty(x.shape, torch.int32), compute(text, Arithmetic.LONG, x=x, **more))

    def low_words(x: View, high: View) -> View:
        """Shifted by 2^31, so that they compare as signed numbers."""
        return words(
            "(x & 0xFFFFFFFF) - 0x80000000 if right_shift(x, 32) == high else loser", x, high=high, loser=loser
        )

    high, values = words("right_shift(x, 32)", out), values.expand(select(out).base.shape)
    scatter(plan, select(high), words("right_shift(x, 32)", values), which)
    low, winners = low_words(out, high), gather(plan, plan.empty(values.shape, torch.int32), select(high))
    scatter(plan, select(low), low_words(values, winners), which)
    return plan.elementwise(
        out, compute("left_shift(high, 32) + low + 0x80000000", Arithmetic.LONG, high=high, low=low)
    )


def _merge(
    plan: Plan, out: View, select: Callable[[View], Selection], values: View, how: str | None, keeps: bool
) -> View:
    """Unless it `keeps` them, the elements that receive values take no part in the result."""
    require(values.dtype == out.dtype and (how is None or how in _COMBINATIONS))
    combination = _COMBINATIONS[how] if how else None
    if combination and not keeps:
        scatter(plan, select(out), _filled(plan, combination.identity, out.dtype))
    if out.dtype == torch.int64 and combination in (MAXIMUM, MINIMUM):
        return _long_extremum(plan, out, select, values, combination)
    scatter(plan, select(out), values, combination)
    if how == "mean":
        if not out.dtype.is_floating_point:
            raise Unsupported(f"no kernel for {out.dtype}")
        counts = _filled(plan, keeps, torch.int32, out.shape)
        scatter(plan, select(counts), _filled(plan, 1, torch.int32), SUM)
        plan.elementwise(out, compute("x / maximum(n, 1)", accumulator(out.dtype), x=out, n=counts))
    return out


def _both_forms(*names: str) -> list[str]:
    return [spelling for name in names for spelling in (name, f"{name}_")]


@plans_each(*_both_forms("scatter", "scatter_add", "scatter_reduce"))
def scatter_elements(operator: Operator, plan: Plan, *args: Any, **kwargs: Any) -> View:
    given = by_name(operator, args, kwargs)
    out, index = _target(operator, plan, given["self"]), given["index"]
    require(isinstance(index, View))
    if not index.count:
        return out
    if "value" in given:
        values = _filled(plan, given["value"], out.dtype)
    else:
        require(isinstance(given["src"], View))
        values, shape = at_least_1d(given["src"]), at_least_1d(index).shape
        require(values.rank == len(shape) and all(map(int.__le__, shape, values.shape)))
        values = values.strided(shape, values.strides)
    how = "add" if "add" in operator.name() else given.get("reduce")
    return _merge(
        plan, out, lambda view: elements(view, given["dim"], index), values, how, given.get("include_self", True)
    )


@plans_each(*_both_forms("index_add", "index_copy", "index_reduce", "index_fill"))
def scatter_slices(operator: Operator, plan: Plan, *args: Any, **kwargs: Any) -> View:
    given = by_name(operator, args, kwargs)
    out, index, values = _target(operator, plan, given["self"]), given["index"], given.get("source")
    require(isinstance(index, View))

    def select(view: View) -> Selection:
        selection = slices(view, given["dim"], index)
        return Selection(selection.base, selection.picks, wraps="value" in given)

    if isinstance(value := given.get("value"), View):
        require(not value.rank)
        values = plan.contiguous(value, out.dtype)
    elif values is None:
        values = _filled(plan, given["value"], out.dtype)
    else:
        require(isinstance(values, View) and at_least_1d(values).shape == select(out).base.shape)
    if given.get("alpha", 1) != 1:
        arithmetic = accumulator(values.dtype)
        require(not values.dtype.is_complex)
        scaled = compute("alpha * x", arithmetic, alpha=plan.scalar(given["alpha"], arithmetic), x=values)
        values = plan.elementwise(plan.empty(values.shape, values.dtype), scaled)
    how = "add" if "alpha" in given else given.get("reduce")
    return _merge(plan, out, select, values, how, given.get("include_self", True))


@planned
def _put(plan: Plan, out: View, indices: list[View | None], values: View, accumulate: bool) -> View:
    how = "add" if accumulate else None
    return _merge(plan, out, lambda view: subscripted(view, indices), values, how, keeps=True)


@implements(aten._index_put_impl_.default)
def index_put(
    tensor: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    if tensor.is_cpu:
        indices = [None if index is None else index.cpu() for index in indices]
        return aten._index_put_impl_(tensor, indices, values.cpu(), accumulate)
    *skipped, mask = indices or [None]
    # One number under one mask needs no count of the selected elements, and so no wait for the GPU.
    if mask is not None and mask.dtype == torch.bool and not values.dim() and not accumulate:
        masked = tensor.shape[len(skipped) : len(skipped) + mask.dim()]
        if all(index is None for index in skipped) and mask.shape == masked:
            trailing = (1,) * (tensor.dim() - len(skipped) - mask.dim())
            return tensor.masked_fill_(mask.to(tensor.device).reshape(mask.shape + trailing), values)
    # Threads run in no order, so values that may overlap their target are set aside first.
    values = values.to(tensor.device, copy=values.untyped_storage() is tensor.untyped_storage())
    return _put(tensor, integer_indices(tensor, indices), values, accumulate)
