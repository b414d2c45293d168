"""Layer norm, group norm and softmax under autograd: forward passes that keep their statistics, and backward passes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...kernels.core.expression import Expression, Load
from ...kernels.core.notation import compute, constant
from ...kernels.core.plan import Plan
from ...kernels.core.storage import NATURAL_DTYPE
from ...kernels.core.view import View, stride_order
from ...kernels.reduction.reduce import SUM, accumulator, reduce
from ..planning import planned
from ..registry import aten, implements, plans
from .rehearsal import require


class _Norm:
    """`x` is normalised over `dims`. `spread` gives a weight or a bias the dimensions of `x`."""

    def __init__(self, plan: Plan, x: View, dims: Sequence[int], spread: Callable[[View], View]) -> None:
        require(x.dtype.is_floating_point)
        self.plan, self.x, self.dims, self.spread = plan, x, dims, spread
        self.arithmetic = accumulator(x.dtype)
        self.length = plan.scalar(math.prod(x.shape[dim] for dim in dims), self.arithmetic)

    def store(self, out: View, text: str, **inputs: Expression | View) -> View:
        return self.plan.elementwise(out, compute(text, self.arithmetic, **inputs))

    def sum(self, source: View, term: str = "x", other: View | None = None) -> View:
        return reduce(self.plan, source, self.dims, SUM, self.arithmetic, term, other)

    def forward(self, weight: View | None, bias: View | None, eps: float, out: View, mean: View, rstd: View) -> None:
        self.store(mean, "sum / n", sum=self.sum(self.x), n=self.length)
        squares, epsilon = self.sum(self.x, "(x - y) * (x - y)", mean), self.plan.scalar(eps, self.arithmetic)
        self.store(rstd, "rsqrt(squares / n + eps)", squares=squares, n=self.length, eps=epsilon)
        gain, shift = (
            Load(self.spread(view)) if view else constant(default, self.arithmetic)
            for view, default in ((weight, 1), (bias, 0))
        )
        self.store(out, "(x - mean) * rstd * gain + shift", x=self.x, mean=mean, rstd=rstd, gain=gain, shift=shift)

    def backward(self, grad: View, mean: View, rstd: View, weight: View | None, outs: Sequence[View | None]) -> None:
        """Fills those of the gradients of `x`, the weight and the bias that are given."""
        plan, x, (of_x, of_weight, of_bias) = self.plan, self.x, outs

        def wide() -> View:
            return plan.empty(x.shape, NATURAL_DTYPE[self.arithmetic], stride_order(x.strides))

        normalised = self.store(wide(), "(x - mean) * rstd", x=x, mean=mean, rstd=rstd)
        if of_x:
            scaled = self.store(wide(), "grad * gain", grad=grad, gain=self.spread(weight)) if weight else grad
            sums = {"sum": self.sum(scaled), "dot": self.sum(scaled, "x * y", normalised)}
            self.store(
                of_x, "rstd * (g - (sum + y * dot) / n)", g=scaled, y=normalised, rstd=rstd, n=self.length, **sums
            )
        for out, term, other in ((of_weight, "x * y", normalised), (of_bias, "x", None)):
            if out:
                target = self.spread(out)
                shared = [dim for dim, size in enumerate(target.shape) if size == 1]
                plan.elementwise(target, reduce(plan, grad, shared, SUM, self.arithmetic, term, other))


def _statistics(plan: Plan, x: View, shape: Sequence[int]) -> list[View]:
    """In fp32 for 16-bit inputs, whose own precision would spoil the gradients."""
    return [plan.empty(shape, NATURAL_DTYPE[accumulator(x.dtype)]) for _ in range(2)]


def _gradients(plan: Plan, x: View, weight: View | None, shape: Sequence[int], wanted: Sequence[bool]) -> list[Any]:
    of_parameters = (plan.empty(shape, (weight or x).dtype) if each else None for each in wanted[1:])
    return [plan.empty_like(x, order=x.order) if wanted[0] else None, *of_parameters]


def _with_gaps(planner: Callable[..., Any]) -> Callable[..., Any]:
    """A plan returns only views. The gradients that the last argument does not ask for are put back as None."""
    run = planned(lambda plan, *args: tuple(filter(None, planner(plan, *args))))

    def function(*args: Any) -> tuple[Any, ...]:
        gradients = iter(run(*args) or ())
        return tuple(next(gradients) if wanted else None for wanted in args[-1])

    return function


def _layer_norm(plan: Plan, x: View, shape: list[int], *parameters: View | None) -> _Norm:
    outer = x.rank - len(shape)
    require(
        shape
        and x.shape[outer:] == tuple(shape)
        and all(not each or each.shape == x.shape[outer:] for each in parameters)
    )
    return _Norm(plan, x, range(outer, x.rank), lambda view: view.expand((1,) * outer + view.shape))


@plans(aten.native_layer_norm.default)
def layer_norm(
    plan: Plan, x: View, shape: list[int], weight: View | None, bias: View | None, eps: float
) -> tuple[View, ...]:
    norm, out = _layer_norm(plan, x, shape, weight, bias), plan.empty(x.shape, x.dtype)
    mean, rstd = _statistics(plan, x, x.shape[: -len(shape)] + (1,) * len(shape))
    norm.forward(weight, bias, eps, out, mean, rstd)
    return out, mean, rstd


@implements(aten.native_layer_norm_backward.default)
@_with_gaps
def layer_norm_backward(
    plan: Plan,
    grad: View,
    x: View,
    shape: list[int],
    mean: View,
    rstd: View,
    weight: View | None,
    bias: View | None,
    wanted: list[bool],
) -> list[View | None]:
    require(grad.shape == x.shape)
    outs = _gradients(plan, x, weight or bias, shape, wanted)
    _layer_norm(plan, x, shape, weight, bias).backward(grad, mean, rstd, weight, outs)
    return outs


def _group_norm(plan: Plan, x: View, groups: int, *parameters: View | None) -> tuple[_Norm, Callable[[View], View]]:
    """It works on [batch, groups, channels, ...]. Also returns what gives an image or a statistic that shape."""
    require(x.rank >= 2 and groups > 0 and x.shape[1] % groups == 0)
    require(all(not each or each.shape == x.shape[1:2] for each in parameters))

    def grouped(view: View) -> View:
        view = view.split(1, groups, view.shape[1] // groups)
        missing = x.rank + 1 - view.rank
        return view.strided(view.shape + (1,) * missing, view.strides + (0,) * missing)

    return _Norm(plan, grouped(x), range(2, x.rank + 1), lambda view: grouped(view.unsqueeze(0))), grouped


@plans(aten.native_group_norm.default)
def group_norm(plan: Plan, x: View, weight: View | None, bias: View | None, *sizes_and_eps: Any) -> tuple[View, ...]:
    *_, groups, eps = sizes_and_eps
    norm, grouped = _group_norm(plan, x, groups, weight, bias)
    results = plan.empty_like(x, order=x.order), *_statistics(plan, x, (x.shape[0], groups))
    norm.forward(weight, bias, eps, *map(grouped, results))
    return results


@implements(aten.native_group_norm_backward.default)
@_with_gaps
def group_norm_backward(
    plan: Plan, grad: View, x: View, mean: View, rstd: View, weight: View | None, *sizes_and_wanted: Any
) -> list[View | None]:
    *_, groups, wanted = sizes_and_wanted
    require(grad.shape == x.shape)
    norm, grouped = _group_norm(plan, x, groups, weight)
    of_x, *of_parameters = outs = _gradients(plan, x, weight, x.shape[1:2], wanted)
    norm.backward(grouped(grad), grouped(mean), grouped(rstd), weight, [of_x and grouped(of_x), *of_parameters])
    return outs


def _softmax_backward(plan: Plan, grad: View, y: View, dim: int, dtype: torch.dtype, term: str, text: str) -> View:
    require(grad.shape == y.shape and y.dtype.is_floating_point)
    arithmetic = accumulator(y.dtype)
    total = reduce(plan, grad, [y.dim(dim)] if y.rank else [], SUM, arithmetic, term, y)
    return plan.elementwise(plan.empty(y.shape, dtype), compute(text, arithmetic, grad=grad, y=y, total=total))


@plans(aten._softmax_backward_data.default)
def softmax_backward(plan: Plan, grad: View, y: View, dim: int, dtype: torch.dtype) -> View:
    return _softmax_backward(plan, grad, y, dim, dtype, "x * y", "y * (grad - total)")


@plans(aten._log_softmax_backward_data.default)
def log_softmax_backward(plan: Plan, grad: View, y: View, dim: int, dtype: torch.dtype) -> View:
    return _softmax_backward(plan, grad, y, dim, dtype, "x", "grad - exp(y) * total")
