"""Tensors whose elements follow from their positions."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.core.expression import Result
from ...kernels.core.notation import compute
from ...kernels.core.plan import Plan
from ...kernels.core.storage import Arithmetic, storage
from ...kernels.core.view import View
from ...kernels.indexing.picks import along, number, positions
from ..private import Operator
from ..registry import aten, plans, register
from .overloads import by_name, is_in_place, plans_each
from .rehearsal import require, writable


def _sequence(plan: Plan, count: int, dtype: torch.dtype, text: str, arithmetic: Arithmetic, **numbers: float) -> View:
    scalars = {name: plan.scalar(value, arithmetic) for name, value in numbers.items()}
    return number(plan, plan.empty((count,), dtype), compute(text, arithmetic, i=Result(Arithmetic.INT), **scalars))


@plans_each("arange")
def arange(operator: Operator, plan: Plan, *args: Any, **kwargs: Any) -> View:
    given: dict[str, Any] = {"start": 0, "step": 1} | by_name(operator, args, kwargs)
    start, end, step = bounds = given["start"], given["end"], given["step"]
    require(all(isinstance(bound, int | float) and math.isfinite(bound) for bound in bounds))
    whole = all(isinstance(bound, int) for bound in bounds)
    dtype = given["dtype"] or (torch.int64 if whole else torch.get_default_dtype())
    require(step and (end - start) * step >= 0 and dtype != torch.bool and not dtype.is_complex)
    require(dtype != torch.int64 or all(bound == int(bound) for bound in bounds))
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    arithmetic = Arithmetic.LONG if whole else storage(dtype).arithmetic
    return _sequence(plan, count, dtype, "start + step * i", arithmetic, start=start, step=step)


@plans(aten.linspace.default)
def linspace(plan: Plan, start: float, end: float, steps: int, *, dtype: torch.dtype | None = None, **_: Any) -> View:
    """Each half counts from its own end, so that both ends are exact."""
    dtype = dtype or torch.get_default_dtype()
    require(steps >= 0 and dtype != torch.bool and not dtype.is_complex and complex not in (type(start), type(end)))
    arithmetic = storage(dtype if dtype.is_floating_point else torch.float64).arithmetic
    if not dtype.is_floating_point:
        start, end = int(start), int(end)
    text = "step = (end - start) / last; start + step * i if i < half else end - step * (last - i)"
    last, half = max(steps - 1, 1), max(steps // 2, 1)
    return _sequence(plan, steps, dtype, text, arithmetic, start=start, end=end, last=last, half=half)


def _into(factory: Operator, *args: Any, out: Tensor) -> Tensor:
    """An `out` of the right size keeps its shape."""
    result = factory(*args, dtype=out.dtype, device=out.device)
    return (
        out.copy_(result.view(out.shape)) if out.numel() == result.numel() else out.resize_(result.shape).copy_(result)
    )


for _factory, _out_form in (
    (aten.arange.start_step, aten.arange.start_out),
    (aten.linspace.default, aten.linspace.out),
):
    register(_out_form, functools.partial(_into, _factory))


def _diagonals(plan: Plan, rows: int, columns: int, text: str, diagonal: int) -> Any:
    """A condition on each element's `row` and `column`."""
    numbers = positions(plan, max(rows, columns))
    row, column = along(numbers.narrow(0, 0, rows), 0, 2), numbers.narrow(0, 0, columns)
    bounded = plan.scalar(min(max(diagonal, -rows), columns), Arithmetic.INT)
    return compute(text, Arithmetic.INT, row=row, column=column, diagonal=bounded)


@plans(aten.eye.default, aten.eye.m)
def eye(plan: Plan, *sizes: int, dtype: torch.dtype | None = None, **_: Any) -> View:
    require(min(sizes) >= 0)
    out = plan.empty((sizes[0], sizes[-1]), dtype or torch.get_default_dtype())
    return plan.elementwise(out, _diagonals(plan, sizes[0], sizes[-1], "column == row", 0))


@plans_each("triu", "tril", "triu_", "tril_")
def triangle(operator: Operator, plan: Plan, source: View, diagonal: int = 0) -> View:
    require(source.rank >= 2)
    text = "column - row >= diagonal" if "triu" in operator.name() else "column - row <= diagonal"
    mask = _diagonals(plan, source.shape[-2], source.shape[-1], text, diagonal)
    out = writable(source) if is_in_place(operator) else plan.empty(source.shape, source.dtype)
    return plan.elementwise(out, compute("x if mask else 0", storage(source.dtype).arithmetic, x=source, mask=mask))
