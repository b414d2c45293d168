"""The two operators of torch.amp.GradScaler, without which fp16 gradients underflow. Neither waits for the GPU."""

import torch
from torch import Tensor

from ...kernels.core.expression import Load
from ...kernels.core.notation import compute
from ...kernels.core.plan import Plan
from ...kernels.core.view import View
from ...kernels.reduction.reduce import MAXIMUM, accumulator, reduce
from ..planning import planned
from ..registry import aten, implements


@planned
def _unscale(plan: Plan, gradient: View, found: View, inverse: View) -> None:
    if not gradient.count:
        return
    arithmetic = accumulator(gradient.dtype)
    is_bad = reduce(plan, gradient, range(gradient.rank), MAXIMUM, term="0 if isfinite(x) else 1")
    is_bad, inverse = is_bad.strided((), ()), inverse.strided((), ())
    plan.elementwise(found, compute("1 if is_bad != 0 else found", arithmetic, is_bad=Load(is_bad), found=Load(found)))
    plan.elementwise(gradient, compute("x * inverse", arithmetic, x=Load(gradient), inverse=Load(inverse)))


@implements(aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale(gradients: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    for gradient in gradients:
        _unscale(gradient, found_inf, inv_scale)


@implements(aten._amp_update_scale_.default)
def update_scale(scale: Tensor, successes: Tensor, found_inf: Tensor, up: float, down: float, interval: int) -> Tensor:
    """The scale falls after an overflow, and grows after `interval` steps without one, as long as it stays finite."""
    overflowed, grown = found_inf.view_as(scale) != 0, scale * up
    is_due = successes.add_(1).view_as(scale) == interval
    successes.masked_fill_((overflowed | is_due).view_as(successes), 0)
    return scale.copy_(torch.where(overflowed, scale * down, torch.where(is_due & grown.isfinite(), grown, scale)))
