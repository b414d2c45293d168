"""Unfolding an image into its patches, and folding them back."""

import itertools
import math
from collections.abc import Sequence

from ...kernels.core.notation import compute
from ...kernels.core.plan import Plan
from ...kernels.core.storage import NATURAL_DTYPE
from ...kernels.core.view import View
from ...kernels.reduction.reduce import accumulator
from ..registry import aten, plans
from .layout import constant_pad
from .rehearsal import require

Pair = Sequence[int]


def _patches(padded: View, kernel: Pair, dilation: Pair, stride: Pair) -> View:
    """[..., channels, kernel rows, kernel columns, rows, columns], over the image's own memory."""
    require(len(kernel) == len(dilation) == len(stride) == 2 and min(*kernel, *dilation, *stride) > 0)
    sizes, (down, across) = padded.shape[-2:], padded.strides[-2:]
    counts = [(sizes[axis] - dilation[axis] * (kernel[axis] - 1) - 1) // stride[axis] + 1 for axis in range(2)]
    require(min(counts) > 0)
    steps = (down * dilation[0], across * dilation[1], down * stride[0], across * stride[1])
    return padded.strided((*padded.shape[:-2], *kernel, *counts), (*padded.strides[:-2], *steps))


@plans(aten.im2col.default)
def im2col(plan: Plan, image: View, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> View:
    require(image.rank in (3, 4) and 0 not in image.shape[-3:] and len(padding) == 2 and min(padding) >= 0)
    padded = constant_pad(plan, image, [padding[1], padding[1], padding[0], padding[0]]) if any(padding) else image
    patches = _patches(padded, kernel, dilation, stride)
    out = plan.empty((*image.shape[:-3], math.prod(patches.shape[-5:-2]), math.prod(patches.shape[-2:])), image.dtype)
    plan.elementwise(out.split(-1, *patches.shape[-2:]).split(-3, *patches.shape[-5:-2]), patches)
    return out


@plans(aten.col2im.default)
def col2im(plan: Plan, columns: View, size: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> View:
    require(columns.rank in (2, 3) and 0 not in columns.shape[-2:] and len(size) == len(padding) == 2)
    require(min(*size, *padding) >= 0 and math.prod(kernel) > 0 and columns.shape[-2] % math.prod(kernel) == 0)
    leading, arithmetic = (*columns.shape[:-2], columns.shape[-2] // math.prod(kernel)), accumulator(columns.dtype)
    sums = plan.empty((*leading, size[0] + 2 * padding[0], size[1] + 2 * padding[1]), NATURAL_DTYPE[arithmetic])
    plan.elementwise(sums, plan.scalar(0, arithmetic))
    patches = _patches(sums, kernel, dilation, stride)
    require(columns.shape[-1] == math.prod(patches.shape[-2:]))
    columns = columns.split(-1, *patches.shape[-2:]).split(-3, *patches.shape[-5:-2])
    # Each step adds as many of the kernel's rows and columns as can land on no pixel twice.
    rows, across = (stride[axis] // math.gcd(stride[axis], dilation[axis]) for axis in range(2))
    for top, left in itertools.product(range(0, kernel[0], rows), range(0, kernel[1], across)):
        target, added = (
            view.narrow(-4, top, min(rows, kernel[0] - top)).narrow(-3, left, min(across, kernel[1] - left))
            for view in (patches, columns)
        )
        plan.elementwise(target, compute("a + b", arithmetic, a=target, b=added))
    inner = sums.narrow(-2, padding[0], size[0]).narrow(-1, padding[1], size[1])
    return plan.elementwise(plan.empty(inner.shape, columns.dtype), inner)
