"""Interpolation, pooling and grid sampling. The windows of each dimension are worked out while planning."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.core.notation import compute
from ...kernels.core.plan import Plan
from ...kernels.core.storage import NATURAL_DTYPE, Arithmetic, require_floats, storage
from ...kernels.core.view import Unsupported, View, stride_order
from ...kernels.indexing.grid_sample import grid_sample
from ...kernels.indexing.picks import Selection, gather
from ...kernels.indexing.window import Windows, slide
from ..private import Operator
from ..registry import aten, plans
from .layout import image_like
from .overloads import by_name, plans_each
from .rehearsal import require
from .remapping import one_dimension

INTERPOLATIONS = (
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)


def _shape(source: View, windows: dict[int, Windows]) -> list[int]:
    return [len(windows[dim].starts) if dim in windows else size for dim, size in enumerate(source.shape)]


def weighted(plan: Plan, source: View, windows: dict[int, Windows]) -> View:
    if not source.dtype.is_floating_point:
        raise Unsupported(f"no kernel for {source.dtype}")
    out = image_like(plan, source, _shape(source, windows))
    *first, last = sorted(windows, key=lambda dim: out.shape[dim] / source.shape[dim])  # shrink early, grow late
    exact = NATURAL_DTYPE[storage(source.dtype).arithmetic]
    for dim in first:
        between = plan.empty(_shape(source, {dim: windows[dim]}), exact, stride_order(out.strides))
        source = slide(plan, source, dim, windows[dim], between)
    return slide(plan, source, last, windows[last], out)


def _max_pooled(plan: Plan, source: View, windows: dict[int, Windows], with_indices: bool) -> View | tuple[View, View]:
    """From the innermost dimension outwards, so that of equal elements the first wins."""
    image, places, plane = source, None, 1
    for dim in sorted(windows, reverse=True):
        shape = _shape(source, {dim: windows[dim]})
        argmax = plan.empty_like(source, shape, torch.int32) if with_indices else None
        source = slide(plan, source, dim, windows[dim], image_like(plan, image, shape), argmax)
        if argmax and places:
            inner = gather(plan, plan.empty_like(argmax), Selection.along(places, {dim: argmax}, shape, pads=True))
            size = plan.scalar(plane, Arithmetic.INT)
            plan.elementwise(
                argmax, compute("outer * size + inner", Arithmetic.INT, outer=argmax, size=size, inner=inner)
            )
        places, plane = argmax, plane * image.shape[dim]
    return (
        (source, plan.elementwise(plan.empty_like(source, dtype=torch.int64, order=source.order), places))
        if places
        else source
    )


def _measured(response: Tensor, size: int) -> Windows:
    """From an operator's response to the combs of `interpolate`."""
    weights, numbered = response.double().flatten(1).T.chunk(2, dim=1)
    taps, used = weights.shape[1], weights != 0
    places = (numbered / weights).nan_to_num().round().long() * taps + torch.arange(taps, device="cpu")
    starts = places.where(used, size).amin(1).clamp(0, size - 1)
    sizes = (places.where(used, -1).amax(1).clamp(max=size - 1) + 1 - starts).clamp(0, taps)
    order = (starts[:, None] + torch.arange(max(int(sizes.max()), 1), device="cpu")) % taps
    return Windows(starts, sizes, weights.gather(1, order))


def interpolation_windows(
    operator: Operator, dtype: torch.dtype, shape: Sequence[int], size: list[int], aligned: bool, *scales: Any
) -> dict[int, Windows]:
    """The weights are PyTorch's own, measured on the CPU.

    A comb has a one at every n-th position, so no window holds two teeth. The response to it is a weight, and the
    response to the same comb with numbered teeth tells whose.
    """
    require(len(shape) == len(size) + 2 and min(*size, *shape[1:]) > 0)
    dtype, windows = torch.float64 if dtype == torch.float64 else torch.float32, {}
    for dim, (length, scale) in enumerate(zip(size, [*scales, None, None, None], strict=False), 2):
        given = shape[dim]
        reach = max(given / max(length - aligned, 1), 1 / (scale or 1), 1) if operator.name().endswith("_aa") else 1
        taps, places = min(math.ceil(4 * reach) + 2, given), torch.arange(given, device="cpu")
        combs = (places % taps == torch.arange(taps, device="cpu")[:, None]).to(dtype)
        probes = torch.cat([combs, combs * (places // taps)])
        windows[dim] = _measured(one_dimension(operator, len(size), probes, length, scale, aligned), given)
    return windows


@plans_each(*INTERPOLATIONS)
def interpolate(operator: Operator, plan: Plan, source: View, *settings: Any) -> View:
    return weighted(plan, source, interpolation_windows(operator, source.dtype, source.shape, *settings))


def _spatial(operator: Operator, source: View) -> range:
    rank = 3 if "3d" in operator.name() else 2
    require(source.rank in (rank + 1, rank + 2) and 0 not in source.shape[-rank - 1 :])
    require(source.dtype != torch.bool and not source.dtype.is_complex)
    return range(source.rank - rank, source.rank)


def _pooled(size: int, kernel: int, stride: int, padding: int, dilation: int, given: dict[str, Any]) -> Windows:
    span = dilation * (kernel - 1) + 1
    require(min(kernel, stride, dilation) > 0 and 0 <= padding <= kernel // 2)
    count = (size + 2 * padding - span + (stride - 1) * given["ceil_mode"]) // stride + 1
    count -= (count - 1) * stride >= size + padding and given["ceil_mode"]
    require(count > 0)
    firsts = torch.arange(count, device="cpu") * stride - padding
    starts = firsts.where(firsts >= 0, firsts % dilation)
    sizes = (((firsts + span).clamp(max=size) - starts + dilation - 1) // dilation).clamp(min=0)
    if "count_include_pad" not in given:
        return Windows(starts, sizes, dilation=dilation)
    divisors = (firsts + span).clamp(max=size + padding) - firsts if given["count_include_pad"] else sizes
    return Windows(starts, sizes, 1 / divisors.double()[:, None])


def pooling_windows(operator: Operator, source: View, given: dict[str, Any]) -> dict[int, Windows]:
    dims = _spatial(operator, source)
    lists = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"], given.get("dilation", [1])
    require(all(len(values) in (1, len(dims)) for values in lists))
    windows = {}
    for axis, dim in enumerate(dims):
        kernel, stride, padding, dilation = (values[axis % len(values)] for values in lists)
        windows[dim] = found = _pooled(source.shape[dim], kernel, stride, padding, dilation, given)
        if (divisor := given.get("divisor_override")) is not None:
            require(divisor)
            weights = torch.full((len(found.sizes), 1), 1 if axis else 1 / divisor, dtype=torch.float64, device="cpu")
            windows[dim] = Windows(found.starts, found.sizes, weights)
    return windows


@plans_each("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices")
def pool(operator: Operator, plan: Plan, *args: Any, **kwargs: Any) -> View | tuple[View, View]:
    source, given = args[0], by_name(operator, args, kwargs)
    windows = pooling_windows(operator, source, given)
    if "count_include_pad" in given:
        return weighted(plan, source, windows)
    return _max_pooled(plan, source, windows, with_indices="indices" in operator.name())


for _operator in (aten.max_pool2d.default, aten.max_pool3d.default):
    plans(_operator)(functools.partial(pool, _operator))


def adaptive_windows(operator: Operator, source: View, size: Sequence[int]) -> dict[int, Windows]:
    dims, averages, windows = _spatial(operator, source), "avg" in operator.name(), {}
    require(len(size) == len(dims) and min(size) >= 0)
    for dim, count in zip(dims, size, strict=True):
        bounds = torch.arange(count + 1, device="cpu") * source.shape[dim]
        starts = bounds[:-1] // count
        sizes = (bounds[1:] + count - 1) // count - starts
        windows[dim] = Windows(starts, sizes, 1 / sizes.double()[:, None] if averages else None)
    return windows


@plans_each("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_pool(operator: Operator, plan: Plan, source: View, size: list[int]) -> View | tuple[View, View]:
    windows, averages = adaptive_windows(operator, source, size), "avg" in operator.name()
    return weighted(plan, source, windows) if averages else _max_pooled(plan, source, windows, with_indices=True)


@plans_each("grid_sampler_2d", "grid_sampler_3d")
def sample(operator: Operator, plan: Plan, image: View, grid: View, mode: int, padding: int, aligned: bool) -> View:
    dims = 3 if "3d" in operator.name() else 2
    require(isinstance(image, View) and isinstance(grid, View) and image.rank == grid.rank == dims + 2)
    require(grid.shape[-1] == dims and grid.shape[0] == image.shape[0] and 0 not in image.shape[2:])
    require(mode in range(3) and padding in range(3))
    require_floats(image.dtype, grid.dtype)
    out = plan.empty_like(image, (*image.shape[:2], *grid.shape[1:-1]))
    return grid_sample(plan, image, grid, (2, 1, 4)[mode], ("zeros", "border", "reflection")[padding], aligned, out)
