"""The step of torch.optim's Adam and AdamW under `fused=True`: one operator for each parameter, in place of eight."""

import functools
import math

import torch
from torch import Tensor

from ...kernels.core.expression import Expression
from ...kernels.core.notation import compute, constant
from ...kernels.core.plan import Number, Plan
from ...kernels.core.storage import FLOATS, Arithmetic
from ...kernels.core.view import Unsupported, View
from ..planning import planned
from ..registry import aten, register
from .rehearsal import require, writable

_MOMENTS = "m = beta1 * mean + rest1 * g; v = beta2 * square + rest2 * g * g"
_UPDATE = "(m / -expm1(step * log_beta1)) / (sqrt(v / -expm1(step * log_beta2)) + eps)"


@functools.partial(planned, late_numbers=True)
def _step(plan: Plan, views: list[View], found_inf: View | None, lr: Number, settings: list[float]) -> None:
    (weight, grad, mean, square, step), (beta1, beta2, eps, l2, decay, sign) = views, settings
    require(all(view.shape == weight.shape and view.dtype == weight.dtype for view in (grad, mean, square)))
    numbers = {"eps": eps, "l2": l2, "decay": decay, "sign": sign}
    for order, beta in ((1, beta1), (2, beta2)):
        logarithm = math.log(beta) if beta else -math.inf
        numbers |= {f"beta{order}": beta, f"rest{order}": 1 - beta, f"log_beta{order}": logarithm}
    inputs: dict[str, Expression | View] = {name: constant(value, Arithmetic.FLOAT) for name, value in numbers.items()}
    inputs |= {"weight": weight, "grad": grad, "mean": mean, "square": square, "step": step.strided((), ())}
    inputs["lr"] = plan.scalar(lr)
    inputs["skips"] = found_inf.strided((), ()) if found_inf else constant(0, Arithmetic.FLOAT)
    inputs["g"] = compute("sign * grad", Arithmetic.FLOAT, **inputs)
    if l2:  # of the weight as it is now
        with_decay = compute("g + l2 * weight", Arithmetic.FLOAT, **inputs)
        inputs["g"] = plan.elementwise(plan.empty(weight.shape, torch.float32), with_decay)

    def update(target: View, name: str, text: str) -> None:
        value = compute(f"{_MOMENTS}; {name} if skips != 0 else {text}", Arithmetic.FLOAT, **inputs)
        plan.elementwise(writable(target), value)

    # The weight comes first, as it is computed from moments that have not been rounded yet.
    update(weight, "weight", f"weight - lr * (decay * weight + {_UPDATE})")
    update(mean, "mean", "m")
    update(square, "square", "v")


def _adam(
    decoupled: bool,
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    _: list[Tensor],
    steps: list[Tensor],
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if amsgrad or any(weight.dtype not in FLOATS for weight in weights):
        raise Unsupported("amsgrad, or no kernel for the dtype")
    l2, decay = (0.0, weight_decay) if decoupled else (weight_decay, 0.0)
    settings = [beta1, beta2, eps, l2, decay, -1.0 if maximize else 1.0]
    for tensors in zip(weights, grads, means, squares, steps, strict=True):
        if grad_scale is not None:
            tensors[1].div_(grad_scale.squeeze())
        _step(tensors, found_inf, lr, settings)


register(aten._fused_adam_.default, functools.partial(_adam, False))
register(aten._fused_adamw_.default, functools.partial(_adam, True))
