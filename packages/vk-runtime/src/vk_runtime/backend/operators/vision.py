"""torchvision's operators that ComfyUI's models use. They are registered by name, so torchvision need not be there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.core.plan import Plan
from ...kernels.core.storage import require_floats
from ...kernels.core.view import Unsupported, View
from ...kernels.indexing import roi_align as kernel
from ..fallback import on_cpu
from ..planning import planned
from ..registry import aten
from .rehearsal import require

_library = torch.library.Library("torchvision", "IMPL")


def _implements(function: Callable[..., Tensor]) -> None:
    def run(*args: Any) -> Tensor:
        try:
            return function(*args)
        except Unsupported as refusal:
            reason = str(refusal)
        return on_cpu(getattr(torch.ops.torchvision, function.__name__).default, args, {}, reason)

    _library.impl(function.__name__, run, "PrivateUse1")


@_implements
@planned
def roi_align(
    plan: Plan, image: View, regions: View, scale: float, down: int, across: int, samples: int, aligned: bool
) -> View:
    require_floats(image.dtype, regions.dtype)
    require(image.rank == 4 and image.count and regions.shape[1:] == (5,) and min(down, across) > 0)
    out = plan.empty((regions.shape[0], image.shape[1], down, across), image.dtype)
    return kernel.roi_align(plan, image, regions, scale, max(samples, 0), aligned, out)


@_implements
def deform_conv2d(image: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int) -> Tensor:
    """An explicit im2col by grid sampling, and then a 1x1 convolution."""
    strides, paddings, dilations, (groups, offset_groups, masked) = (
        settings[:2],
        settings[2:4],
        settings[4:6],
        settings[6:],
    )
    require_floats(image.dtype, offset.dtype)
    require(image.dim() == weight.dim() == 4 and image.numel() and weight.numel())
    require(min(*strides, *dilations, groups, offset_groups) > 0 and min(paddings) >= 0)
    (batch, channels, *sizes), taps = image.shape, weight.shape[2:]
    outputs = [(sizes[i] + 2 * paddings[i] - dilations[i] * (taps[i] - 1) - 1) // strides[i] + 1 for i in range(2)]
    require(channels == weight.shape[1] * groups and channels % offset_groups == 0)
    require(offset.shape == (batch, 2 * offset_groups * taps.numel(), *outputs))
    require(not masked or mask.shape == (batch, offset_groups * taps.numel(), *outputs))

    offsets = offset.reshape(batch * offset_groups, *taps, 2, *outputs).float()
    coordinates = []
    for axis in (1, 0):
        tap, place = (torch.arange(count[axis], device=image.device) for count in (taps, outputs))
        centres = tap.view(-1, *[1] * (3 - axis)) * dilations[axis] + place.view(-1, *[1] * (1 - axis)) * strides[axis]
        coordinates.append((offsets[:, :, :, axis] + (centres - paddings[axis]) + 0.5) * (2 / sizes[axis]) - 1)
    grid = torch.stack(coordinates, -1).view(batch * offset_groups, -1, outputs[1], 2)
    columns = aten.grid_sampler_2d(image.reshape(len(grid), -1, *sizes), grid, 0, 0, False)
    if masked:
        columns = columns * mask.reshape(len(grid), 1, *grid.shape[1:3])
    return functional.conv2d(
        columns.reshape(batch, -1, *outputs), weight.flatten(1)[..., None, None], bias, groups=groups
    )
