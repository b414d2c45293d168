"""Convolution in one to three dimensions, as a GEMM with implicit im2col."""

import math
from collections.abc import Sequence
from pathlib import Path

from ..core.arguments import Argument, Divisor
from ..core.expression import Expression, Result, formula
from ..core.plan import Plan
from ..core.view import View, channels_last_order
from . import engines, scaling, winograd
from .cost_model import Problem
from .gemm import gemm
from .geometry import Geometry
from .loader import CHUNK, Loader, element_defines, is_aligned, strided

_KIND = "convolution"


def convolve(plan: Plan, image: View, weight: View, bias: View | None, geometry: Geometry, out: View) -> None:
    """All are in PyTorch's order of dimensions. `out` should be stored with its channels last."""
    groups, last = geometry.groups, channels_last_order(image.rank)
    channels, taps = image.shape[1] // groups, weight.shape[2:]
    if channels % CHUNK == 0:
        image = plan.channels_last(image)
    if not geometry.transposed:
        weight = plan.channels_last(weight)
    problem = Problem(groups, out.count // out.shape[1], out.shape[1] // groups, channels * math.prod(taps))
    engine = engines.choose(plan, image.dtype, _KIND, min(problem.m, problem.n * math.prod(taps)), problem.operations)
    if winograd.pays(image, weight, geometry, out, engines.merit(plan, engine, image.dtype)):
        winograd.convolve(plan, image, weight, bias, geometry, out)
        return

    if geometry.transposed:
        filters = weight.split(0, groups, channels).move(1, -1)
    else:
        filters = weight.permute(last).split(0, groups, problem.n)
    filters = plan.reshape(filters, (groups, problem.n, problem.k))
    target = out.permute(last).split(-1, groups, problem.n).move(-2, 0)

    def by_filter(view: View) -> View:
        """From [groups, filters]."""
        return view.strided(target.shape, [view.strides[0], *[0] * (out.rank - 1), view.strides[1]])

    epilogue: Expression | None = None
    if bias is not None:
        epilogue = formula("sum + bias", sum=Result(), bias=by_filter(bias.split(0, groups, problem.n)))
    if engine.scales(image.dtype):
        image, image_scales = scaling.in_fp16(plan, engine, image.permute(last), range(1, image.rank))
        filters, filter_scales = scaling.in_fp16(plan, engine, filters, [2])
        image, epilogue = image.move(-1, 1), scaling.descaled(epilogue, image_scales, by_filter(filter_scales))

    pixels = image.permute(last).split(-1, groups, channels).move(-2, 0)
    is_linear = {*taps, *geometry.stride} == {1} and not any(geometry.padding) and image.shape[2:] == out.shape[2:]
    a = strided(pixels, 1) if is_linear else _im2col(image, taps, out, geometry, is_aligned(pixels))
    gemm(plan, engine, a, strided(filters, 1), problem, target, epilogue, _KIND)


def _im2col(image: View, taps: Sequence[int], out: View, geometry: Geometry, aligned: bool) -> Loader:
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
    return Loader(Path(__file__).with_name("im2col.glsl"), arguments, defines, image.dtype.itemsize)
