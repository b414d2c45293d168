"""The RMS norm over each pixel's channels that video VAEs spell out in plain operators."""

from vk_runtime.backend.planning import planned
from vk_runtime.kernels.core.expression import Result, formula
from vk_runtime.kernels.core.plan import Plan
from vk_runtime.kernels.core.storage import require_floats
from vk_runtime.kernels.core.view import View, channels_last_order
from vk_runtime.kernels.norm.rows import Mode, normalise_rows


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
