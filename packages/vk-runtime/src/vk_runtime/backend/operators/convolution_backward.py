"""The gradients of convolution: a convolution of the opposite kind for the input, and a GEMM for the weight."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.core.storage import require_floats
from ...kernels.gemm.geometry import Geometry
from ..registry import aten, implements

_MOST_UNFOLDED = 1 << 26  # elements of the explicit im2col at a time


def _weight_gradient(image: Tensor, grad: Tensor, taps: Sequence[int], geometry: Geometry) -> Tensor:
    """K runs over the batch and the positions, along which an implicit im2col could not load whole chunks."""
    groups, positions = geometry.groups, grad.shape[2:]
    if any(geometry.padding):
        image = functional.pad(image, [margin for margin in geometry.padding[::-1] for _ in range(2)])
    image_stride, channel_stride, *strides = image.stride()
    channels, k = image.shape[1] // groups, len(image) * positions.numel()
    between_taps, between_positions = (
        [stride * step for stride, step in zip(strides, steps, strict=True)]
        for steps in (geometry.dilation, geometry.stride)
    )
    patches = image.as_strided(
        (groups, channels, *taps, len(image), *positions),
        (channels * channel_stride, channel_stride, *between_taps, image_stride, *between_positions),
    )
    a = grad.transpose(0, 1).reshape(groups, -1, k).contiguous()
    bands = patches.split(max(_MOST_UNFOLDED // (groups * math.prod(taps) * k), 1), 1)
    results = [torch.bmm(a, band.reshape(groups, -1, k).mT) for band in bands]
    return (torch.cat(results, 2) if len(results) > 1 else results[0]).view(grad.shape[1], channels, *taps)


@implements(aten.convolution_backward.default)
def convolution_backward(
    grad: Tensor,
    image: Tensor,
    weight: Tensor,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    require_floats(grad.dtype, image.dtype, weight.dtype)
    taps = weight.shape[2:]
    stride, padding, dilation = (each * len(taps) if len(each) == 1 else each for each in (stride, padding, dilation))
    of_image = of_weight = of_bias = None
    if wanted[2]:
        of_bias = grad.sum([0, *range(2, grad.dim())])
    if not (grad.numel() and image.numel()):
        return torch.zeros_like(image) if wanted[0] else None, torch.zeros_like(weight) if wanted[1] else None, of_bias
    if wanted[0]:
        # A strided convolution may leave its input's last positions unread, and a transposed one may add some.
        sizes = zip(image.shape[2:], padding, dilation, taps, stride, strict=True)
        unread = [0 if transposed else (size + 2 * pad - gap * (n - 1) - 1) % step for size, pad, gap, n, step in sizes]
        of_image = aten.convolution(grad, weight, None, stride, padding, dilation, not transposed, unread, groups)
        if of_image.shape != image.shape:
            of_image = of_image[tuple(map(slice, image.shape))]
    if wanted[1]:
        larger, smaller = (grad, image) if transposed else (image, grad)
        of_weight = _weight_gradient(larger, smaller, taps, Geometry(stride, padding, dilation, groups))
    return of_image, of_weight, of_bias
