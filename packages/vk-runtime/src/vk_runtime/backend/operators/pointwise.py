"""Plans the elementwise operators of formulas.py: promotion, broadcasting and layout. Numbers are bound at launch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...kernels.core.complex import assignments, parts
from ...kernels.core.expression import Expression, Load, rounded
from ...kernels.core.notation import compute, constant
from ...kernels.core.plan import Number, Plan
from ...kernels.core.storage import Arithmetic, storage
from ...kernels.core.view import Unsupported, View, stride_order
from ..private import Operator
from .formulas import BOOLEAN, COMPLEX, IN_DOUBLE, INTEGER, REAL
from .overloads import by_name, is_in_place, plans_each
from .rehearsal import broadcast, miniature, rehearse, require, writable

_NAMES = sorted({key.split()[0] for key in REAL | INTEGER | COMPLEX})
_PROMOTED = ("self", "other", "exponent", "end", "values", "tensor1", "tensor2", "min", "max")


def _rows(dtype: torch.dtype) -> dict[str, str]:
    return REAL if dtype.is_floating_point else BOOLEAN if dtype == torch.bool else INTEGER


def _absent(name: str, dtype: torch.dtype) -> float:
    """What an optional number means when it is None."""
    limits = torch.finfo(dtype if dtype.is_floating_point else torch.float32)
    return {"posinf": limits.max, "neginf": limits.min, "eps": -1}.get(name, 0)


def result_like(plan: Plan, views: Sequence[View], result: torch.Tensor) -> View:
    """A buffer for the broadcast of the views, with the dtype and layout of a rehearsal's result."""
    shape, order = broadcast(*(view.shape for view in views)), stride_order(result.stride())
    full = [view for view in views if view.shape == shape]
    model = next((view for view in full if view.apparent), next(iter(full), None))
    return plan.empty_like(model, shape, result.dtype, order) if model else plan.empty(shape, result.dtype, order)


def _common_dtype(given: dict[str, Any]) -> torch.dtype:
    first, *others = (miniature(given[name]) for name in _PROMOTED if given.get(name) is not None)
    for other in others:
        dtype = torch.result_type(first, other)
        first = torch.empty((1,) if getattr(first, "ndim", 0) or getattr(other, "ndim", 0) else (), dtype=dtype)
    return first.dtype


def _complex(plan: Plan, name: str, out: View, common: torch.dtype, given: dict[str, Any]) -> View:
    if name not in COMPLEX or given.get("rounding_mode"):
        raise Unsupported(f"no kernel for {common}")
    arithmetic = storage(common.to_real()).arithmetic
    inputs: dict[str, Expression] = {}
    for key, value in given.items():
        if isinstance(value, Number):
            inputs[key] = plan.scalar(value, arithmetic)
            inputs[f"{key}_i"] = plan.scalar(replace(value, imaginary=True), arithmetic)
        elif value is not None:
            inputs[key], inputs[f"{key}_i"] = parts(
                Load(value) if isinstance(value, View) else constant(value, arithmetic)
            )
    real, *imaginary = (compute(text, arithmetic, **inputs) for text in COMPLEX[name])
    # A complex128 is stored in two steps, and the first must not change what the second reads.
    target = plan.empty_like(out) if out is given.get("self") and out.dtype == torch.complex128 else out
    for view, value in assignments(target, real, *imaginary or [constant(0, arithmetic)]):
        plan.elementwise(view, value)
    return out if target is out else plan.elementwise(out, target)


@plans_each(*_NAMES, *(f"{name}_" for name in _NAMES), late_numbers=True)
def elementwise(operator: Operator, plan: Plan, *args: Any, **kwargs: Any) -> View:
    given = by_name(operator, args, kwargs)
    name = operator.overloadpacket.__name__
    name = name if name in _NAMES else name.removesuffix("_")
    views = [value for value in given.values() if isinstance(value, View)]
    result = rehearse(operator.overloadpacket, *args, **kwargs)
    if is_in_place(operator):
        out = args[0] if name in ("fill", "zero") else writable(args[0])
        require(isinstance(out, View) and out.shape == broadcast(*(view.shape for view in views)))
    else:
        out = result_like(plan, views, result)

    narrows = is_in_place(operator) or result.dtype == torch.bool or any(view.dtype.is_complex for view in views)
    common = _common_dtype(given) if narrows else result.dtype
    if common.is_complex:
        return _complex(plan, name, out, common, given)
    arithmetic = Arithmetic.INT if common == torch.bool else storage(common).arithmetic
    arithmetic = Arithmetic.DOUBLE if name in IN_DOUBLE else arithmetic
    key = " ".join([name, *(value for value in given.values() if isinstance(value, str))])
    if key not in _rows(common) or "decimals" in given:
        raise Unsupported(f"no kernel for {common}")
    # Sums and products keep the precision of their scalars. Comparisons and integers see them in the common dtype.
    exact = result.dtype == torch.bool or not common.is_floating_point

    def operand(name: str, value: Any) -> Expression:
        if not isinstance(value, View | Number):
            return constant(_absent(name, common) if value is None else value, arithmetic)
        if name in ("mask", "condition"):
            return Load(value) if isinstance(value, View) else plan.scalar(value, Arithmetic.BOOL)
        loaded = Load(value) if isinstance(value, View) else plan.scalar(value, storage(common).arithmetic)
        return rounded(loaded, common) if exact else loaded

    if name == "clamp" and None in (given["min"], given["max"]):
        key = "clamp_max" if given["min"] is None else "clamp_min"
    inputs = {name: operand(name, value) for name, value in given.items() if not isinstance(value, str)}
    return plan.elementwise(out, compute(_rows(common)[key], arithmetic, **inputs))
