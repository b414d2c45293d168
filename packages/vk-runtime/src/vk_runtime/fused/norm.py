"""The adaptive norms of diffusion transformers, and the RMS norm over each pixel's channels of video VAEs."""

import functools

from ..backend.planning import planned
from ..kernels.core.expression import Result, formula
from ..kernels.core.plan import Plan
from ..kernels.core.storage import require_floats
from ..kernels.core.view import Unsupported, View, channels_last_order
from ..kernels.norm.rows import Mode, normalise_rows


@planned
def channel_norm(plan: Plan, image: View, gain: View | None, epsilon: float) -> View:
    """`image` is [batch, channels, ...], and `gain` broadcasts to it. The result is stored as convolutions want it."""
    require_floats(image.dtype)
    last = channels_last_order(image.rank)
    out = plan.empty(image.shape, image.dtype, image.order, last)
    value = formula("x * gain", x=Result(), gain=gain.expand(image.shape).permute(last)) if gain else None
    pixels = plan.channels_last(image).permute(last)
    normalise_rows(plan, Mode.RMS_NORM, pixels, image.shape[1], out.permute(last), value, epsilon)
    return out


def _adaptive_norm(mode: Mode, plan: Plan, x: View, scale: View, shift: View, eps: float) -> View:
    require_floats(x.dtype, scale.dtype, shift.dtype)
    if not x.rank:
        raise Unsupported("no rows")
    out = plan.empty(x.shape, x.dtype)
    modulated = formula("fma(x, 1.0 + scale, shift)", x=Result(), scale=scale, shift=shift)
    normalise_rows(plan, mode, x, x.shape[-1], out, modulated, eps)
    return out


# Each normalises the last dimension of x, and returns that * (1 + scale) + shift.
adaptive_layer_norm = planned(functools.partial(_adaptive_norm, Mode.LAYER_NORM))
adaptive_rms_norm = planned(functools.partial(_adaptive_norm, Mode.RMS_NORM))
