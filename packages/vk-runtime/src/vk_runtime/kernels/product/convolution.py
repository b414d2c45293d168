"""Convolution in one to three dimensions, as a product with the input's patches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.arguments import Argument, Divisor
from ..core.expression import Result, formula
from ..core.plan import Plan
from ..core.view import View, channels_last_order
from .loader import CHUNK, Loader, element_defines, is_aligned, strided
from .multiplier import Tile
from .product import product
from .tiles import Problem


@dataclass(frozen=True)
class Geometry:
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int = 1
    transposed: bool = False


def convolve(
    plan: Plan,
    image: View,
    weight: View,
    bias: View | None,
    geometry: Geometry,
    out: View,
    choice: tuple[Tile, int] | None = None,
) -> None:
    """All are in PyTorch's order of dimensions. `out` should be stored with its channels last."""
    groups, last = geometry.groups, channels_last_order(image.rank)
    channels, taps = image.shape[1] // groups, weight.shape[2:]
    if channels % CHUNK == 0:
        image = plan.channels_last(image)
    if geometry.transposed:
        filters = weight.split(0, groups, channels).move(1, -1)
    else:
        filters = plan.channels_last(weight).permute(last).split(0, groups, weight.shape[0] // groups)
    problem = Problem(groups, out.count // out.shape[1], out.shape[1] // groups, channels * math.prod(taps))
    filters = plan.reshape(filters, (groups, problem.columns, problem.depth))

    pixels = image.permute(last).split(-1, groups, channels).move(-2, 0)
    is_linear = {*taps, *geometry.stride} == {1} and not any(geometry.padding) and image.shape[2:] == out.shape[2:]
    a = strided(pixels, 1) if is_linear else _patches(image, taps, out, geometry, is_aligned(pixels))
    target = out.permute(last).split(-1, groups, problem.columns).move(-2, 0)
    value = None
    if bias is not None:
        spread = bias.strided(target.shape, [problem.columns * bias.strides[0], *[0] * (out.rank - 1), bias.strides[0]])
        value = formula("sum + bias", sum=Result(), bias=spread)
    product(plan, a, strided(filters, 1), problem, image.dtype, target, value, "convolution", choice)


def _patches(image: View, taps: Sequence[int], out: View, geometry: Geometry, aligned: bool) -> Loader:
    steps = geometry.stride[::-1]
    arguments: dict[str, Argument] = {
        "base": image,
        "channels": Divisor(image.shape[1] // geometry.groups),
        "channel_stride": image.strides[1],
        "image_stride": image.strides[0],
        "sizes": image.shape[:1:-1],
        "strides": image.strides[:1:-1],
        "dilation": geometry.dilation[::-1],
        "taps": [Divisor(size) for size in taps[::-1]],
        "outputs": [Divisor(size) for size in out.shape[:1:-1]],
        "steps": [Divisor(step) for step in steps] if geometry.transposed else steps,
        "padding": geometry.padding[::-1],
    }
    defines = element_defines(image.dtype, aligned) | {"AXES": len(taps), "TRANSPOSED": geometry.transposed}
    return Loader(Path(__file__).with_name("patches.glsl"), arguments, defines, image.dtype.itemsize)
