"""Reductions. Each is one or two passes of the reduction kernel, and a formula that fuses with what follows."""

import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.core.expression import Expression, Load
from ...kernels.core.notation import compute
from ...kernels.core.plan import Plan
from ...kernels.core.view import Unsupported, View
from ...kernels.reduction.reduce import MAXIMUM, MINIMUM, PRODUCT, SUM, Combination, accumulator, reduce
from ..private import Operator
from ..registry import aten, implements, plans
from .overloads import by_name, plans_each
from .rehearsal import broadcast, rehearse, require


class Reduction:
    """One call: its arguments as PyTorch reads them, and the steps that all reductions share."""

    def __init__(self, operator: Operator, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.plan, self.name, self.given = plan, operator.overloadpacket.__name__, by_name(operator, args, kwargs)
        self.source: View = args[0]
        results = rehearse(operator, *args, **{name: 0 if name == "correction" else kwargs[name] for name in kwargs})
        self.dtypes = [result.dtype for result in (results if isinstance(results, tuple) else [results])]
        self.arithmetic = accumulator(self.dtypes[0])
        dim: Any = self.given.get("dim")
        everything = dim is None or (dim == [] and self.name not in ("any", "all"))
        dims = range(self.source.rank) if everything else [dim] if isinstance(dim, int) else dim
        self.dims = {self.source.dim(dim) for dim in dims if self.source.rank}
        self.length = math.prod(self.source.shape[dim] for dim in self.dims)
        if any(dtype.is_complex for dtype in (self.source.dtype, *self.dtypes)) and self.name != "sum":
            raise Unsupported("no kernel for complex numbers")

    def over(self, combination: Combination, term: str = "x", **options: Any) -> View:
        options.setdefault("arithmetic", self.arithmetic)
        return reduce(self.plan, self.source, self.dims, combination, term=term, **options)

    def finish(self, total: View, text: str = "x", position: int = 0, **inputs: float | View) -> View:
        """One of the results, as a formula in the total `x`."""
        plan, arithmetic = self.plan, accumulator(total.dtype)
        kept = [dim for dim in range(total.rank) if dim not in self.dims or self.given.get("keepdim")]
        out = plan.empty([total.shape[dim] for dim in kept], self.dtypes[position])
        named: dict[str, Expression] = {
            name: Load(value.permute(kept)) if isinstance(value, View) else plan.scalar(value, arithmetic)
            for name, value in {"x": total, **inputs}.items()
        }
        return plan.elementwise(out, compute(text, arithmetic, **named))


def reduces(*names: str) -> Any:
    """Registers a function of a Reduction."""

    def decorate(function: Any) -> Any:
        def planner(operator: Operator, plan: Plan, *args: Any, **kwargs: Any) -> Any:
            return function(Reduction(operator, plan, args, kwargs))

        return plans_each(*names)(planner)

    return decorate


_PLAIN = {
    "sum": (SUM, "x"),
    "nansum": (SUM, "0 if isnan(x) else x"),
    "prod": (PRODUCT, "x"),
    "amax": (MAXIMUM, "x"),
    "amin": (MINIMUM, "x"),
}


@reduces(*_PLAIN)
def plain(call: Reduction) -> View:
    if call.dtypes[0] == torch.bool:
        return call.finish(call.over(_PLAIN[call.name][0], "x != 0", arithmetic=accumulator(call.source.dtype)))
    return call.finish(call.over(*_PLAIN[call.name]))


@reduces("mean")
def mean(call: Reduction) -> View:
    return call.finish(call.over(SUM), "x / n", n=call.length)


@reduces("any", "all")
def truth(call: Reduction) -> View:
    term, verdict = ("x != 0", "x != 0") if call.name == "any" else ("x == 0", "x == 0")
    return call.finish(call.over(SUM, term, arithmetic=accumulator(call.source.dtype)), verdict)


@reduces("max", "min", "argmax", "argmin")
def extremum(call: Reduction) -> View | tuple[View, View]:
    arithmetic = accumulator(call.source.dtype)
    best = call.over(MAXIMUM if call.name.endswith("max") else MINIMUM, arithmetic=arithmetic)
    if "dim" not in call.given:
        return call.finish(best)
    first = call.over(MINIMUM, "x == y or isnan(x)", arithmetic=arithmetic, other=best, numbered=True)
    return call.finish(first) if call.name.startswith("arg") else (call.finish(best), call.finish(first, position=1))


@reduces("aminmax")
def extrema(call: Reduction) -> tuple[View, View]:
    return call.finish(call.over(MINIMUM)), call.finish(call.over(MAXIMUM))


@reduces("var", "std", "var_mean", "std_mean")
def variance(call: Reduction) -> View | tuple[View, View]:
    """In two passes, as the mean of squares less the squared mean would cancel."""
    plan, total = call.plan, call.over(SUM)
    centre = plan.elementwise(
        total, compute("x / n", call.arithmetic, x=total, n=plan.scalar(call.length, call.arithmetic))
    )
    correction = call.given["correction"]
    spread = call.finish(
        call.over(SUM, "(x - y) * (x - y)", other=centre),
        "x / n" if call.name.startswith("var") else "sqrt(x / n)",
        n=max(call.length - (1 if correction is None else correction), 0),
    )
    return (spread, call.finish(centre, position=1)) if call.name.endswith("mean") else spread


def _norm_formulas(order: float, x: str) -> tuple[Combination, str, str]:
    """How terms combine, the term of an element `x`, and the norm as a formula in their total."""
    if math.isinf(order):
        return MAXIMUM if order > 0 else MINIMUM, f"abs({x})", "maximum(x, 0)"
    forms = {0.0: (f"{x} != 0", "x"), 1: (f"abs({x})", "x"), 2: (f"{x} * {x}", "sqrt(x)")}
    term, root = forms.get(order) or (f"pow(abs({x}), {order})", f"pow(x, {1 / order})")
    return SUM, term, root


@plans(aten._cdist_forward.default)
def distances(plan: Plan, a: View, b: View, order: float, *_: Any) -> View:
    """For the Euclidean distances of more than 25 points, PyTorch calls a GEMM instead."""
    require(min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-1] and order >= 0)
    require(a.dtype == b.dtype and a.dtype.is_floating_point)
    out = plan.empty((*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]), a.dtype)
    combination, term, root = _norm_formulas(order, "(x - y)")
    pairs = a.unsqueeze(-2).expand((*out.shape, a.shape[-1]))
    total = reduce(plan, pairs, [out.rank], combination, term=term, other=b.unsqueeze(-3)).select(-1, 0)
    return plan.elementwise(out, compute(root, accumulator(a.dtype), x=total))


@reduces("linalg_vector_norm")
def vector_norm(call: Reduction) -> View:
    combination, term, root = _norm_formulas(call.given["ord"], "x")
    return call.finish(call.over(combination, term), root)


@reduces("logsumexp")
def logsumexp(call: Reduction) -> View:
    row_max = call.over(MAXIMUM)
    call.plan.elementwise(row_max, compute("x if isfinite(x) else 0", call.arithmetic, x=row_max))
    return call.finish(call.over(SUM, "exp(x - y)", other=row_max), "log(x) + row_max", row_max=row_max)


@implements(aten.count_nonzero.dim_IntList)
def count_nonzero(tensor: Tensor, dim: list[int]) -> Tensor:
    return (tensor != 0).sum(dim)


@implements(aten.equal.default)
def equal(tensor: Tensor, other: Tensor) -> bool:
    return tensor.shape == other.shape and bool((tensor == other).all())
