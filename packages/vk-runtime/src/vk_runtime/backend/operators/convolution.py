"""Convolution: one to three dimensions, grouped, dilated and transposed."""

from typing import Any

from ...kernels.core.plan import Plan
from ...kernels.core.storage import require_floats
from ...kernels.core.view import Unsupported, View, channels_last_order
from ...kernels.gemm.convolution import convolve
from ...kernels.gemm.geometry import Geometry
from ..registry import aten, implements, plans


@plans(aten.convolution.default)
def convolution(
    plan: Plan,
    image: View,
    weight: View,
    bias: View | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> View:
    require_floats(*(view.dtype for view in (image, weight, bias) if view))
    axes = image.rank - 2
    stride, padding, dilation, output_padding = (
        values * axes if len(values) == 1 else values for values in (stride, padding, dilation, output_padding)
    )
    if {weight.rank - 2, len(stride), len(padding), len(dilation)} != {axes} or axes < 1 or not weight.count:
        raise Unsupported("invalid arguments")

    spans = [(taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation, strict=True)]
    axes_of = list(zip(image.shape[2:], spans, stride, padding, strict=True))
    valid = min(*stride, *dilation, groups, *image.shape[1:]) > 0 and min(padding) >= 0
    if not valid:
        raise Unsupported("invalid arguments")
    if transposed:
        inputs, outputs = weight.shape[0], weight.shape[1] * groups
        extras = list(zip(output_padding, stride, dilation, strict=False))
        valid = len(extras) == axes and all(0 <= extra < max(step, gap) for extra, step, gap in extras)
        sizes = [(size - 1) * step - 2 * pad + span for size, span, step, pad in axes_of]
        sizes = [size + extra for size, extra in zip(sizes, output_padding, strict=False)]
    else:
        inputs, outputs = weight.shape[1] * groups, weight.shape[0]
        sizes = [(size + 2 * pad - span) // step + 1 for size, span, step, pad in axes_of]
    if (
        not valid
        or min(sizes) < 1
        or inputs != image.shape[1]
        or weight.shape[0] % groups
        or (bias and bias.shape != (outputs,))
    ):
        raise Unsupported("invalid arguments")

    last = channels_last_order(image.rank)
    order = last if image.appears_channels_last or weight.appears_channels_last else None
    out = plan.empty((image.shape[0], outputs, *sizes), image.dtype, order, last)
    if out.count:
        convolve(plan, image, weight, bias, Geometry(stride, padding, dilation, groups, transposed), out)
    return out


@implements(aten.convolution_overrideable.default)
def convolution_overrideable(*args: Any) -> Any:
    """Where PyTorch's older entry points, such as _convolution, arrive."""
    return aten.convolution.default(*args)
