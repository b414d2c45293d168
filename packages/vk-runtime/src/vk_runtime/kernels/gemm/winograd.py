"""3x3 convolution in a quarter of the multiplications, by Winograd's F(4x4, 3x3) in fp32.

Its error is some 1e-6 of the largest result, far below the rounding of the 16-bit types for which it is used. Taps in
time become more channels. Scratch memory is bounded by working in slices of the tiles and the filters.
"""

import math
from pathlib import Path

import torch

from ..core.arguments import Argument, Divisor, Read
from ..core.expression import Expression, Result, formula
from ..core.integers import ceil_div, round_up
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.storage import storage
from ..core.view import View, channels_last_order
from .cost_model import Problem
from .engines import FMA
from .gemm import gemm
from .geometry import Geometry
from .loader import CHUNK, is_aligned, strided

_POINTS = 36
_KIND = "convolution"
_THREADS, _WIDTH = 128, 2
_SLICE_UNIT = 128
_MOST_SCRATCH = 128 << 20  # bytes, for each of three buffers
_MARGIN = 1.2


def _tiles(out: View) -> tuple[int, int, int]:
    """How many 4x4 tiles there are along the width, the height and time."""
    return ceil_div(out.shape[-1], 4), ceil_div(out.shape[-2], 4), math.prod(out.shape[2:-2])


def pays(image: View, weight: View, geometry: Geometry, out: View, rival_speed: float) -> bool:
    """`rival_speed` is that of the engine that would multiply otherwise, relative to fp32 FMA."""
    plain = geometry.groups == 1 and not geometry.transposed and {*geometry.stride[-2:], *geometry.dilation[-2:]} == {1}
    if not (plain and image.rank in (4, 5) and weight.shape[-2:] == (3, 3) and image.dtype.itemsize == 2):
        return False
    if not is_aligned(image.move(1, -1)) or out.shape[1] % CHUNK:
        return False
    filters, depth, tiles = weight.shape[0], weight.count // weight.shape[0] // 9, out.shape[0] * math.prod(_tiles(out))
    products = 2 * _POINTS * round_up(tiles, 64) * filters * depth
    traffic = BYTE_COST * 8 * _POINTS * (tiles * (depth + filters) + filters * depth)
    return _MARGIN * (products + traffic) < 2 * out.count * 9 * depth / rival_speed


def _slice(count: int, elements_each: int, budget: int) -> int:
    """The length of equal slices, as few as the budget allows."""
    most = max(1, budget // (4 * _POINTS * elements_each * _SLICE_UNIT))
    units = ceil_div(count, _SLICE_UNIT)
    return min(count, ceil_div(units, ceil_div(units, most)) * _SLICE_UNIT)


def _transform(
    plan: Plan,
    name: str,
    count: int,
    arguments: dict[str, Argument],
    out: View,
    epilogue: Expression | None = None,
    partial: bool = False,
    **defines: str,
) -> None:
    kernel = Kernel(
        Path(__file__).with_name(f"winograd_{name}.comp"),
        _KIND,
        f"Winograd {name} {count}",
        groups=ceil_div(count, _THREADS * _WIDTH),
        cost=BYTE_COST * 5 * _POINTS * count,
        arguments={"count": count, **arguments},
        defines=defines,
        threads=_THREADS,
        width=_WIDTH,
        partial=partial,
    )
    plan.launch(kernel, out, epilogue)


def convolve(plan: Plan, image: View, weight: View, bias: View | None, geometry: Geometry, out: View) -> None:
    """The arguments are in PyTorch's order of dimensions, and stored with their channels last."""
    filters, channels = weight.shape[:2]
    time_taps, grid = math.prod(weight.shape[2:-2]), _tiles(out)
    depth, tiles, last = time_taps * channels, out.shape[0] * math.prod(grid), channels_last_order(image.rank)
    frames = image if image.rank == 5 else image.unsqueeze(2)
    patches: dict[str, Argument] = {
        "image": image,
        "channels": Divisor(channels),
        "time_taps": Divisor(time_taps),
        "tiles": [Divisor(size) for size in grid],
        "sizes": frames.shape[:1:-1],
        "strides": (*frames.strides[:1:-1], frames.strides[0]),
        "padding": (*geometry.padding[::-1], 0)[:3],
        "time_step": geometry.stride[0],
        "time_gap": geometry.dilation[0],
    }
    budget = min(_MOST_SCRATCH, plan.adapter.total_memory // 128)
    columns = _slice(filters, depth, budget)
    rows = _slice(tiles, max(depth, columns), budget)
    scratch = [plan.empty((_POINTS * size,), torch.float32) for size in (rows * depth, columns * depth, rows * columns)]

    def part(buffer: int, *shape: int) -> View:
        return scratch[buffer].narrow(0, 0, _POINTS * math.prod(shape)).split(0, _POINTS, *shape)

    for left in range(0, filters, columns):
        width = min(columns, filters - left)
        source, taps = Read(weight.permute(last).narrow(0, left, width)), part(1, width, depth)
        _transform(plan, "taps", width * depth, {"filters": source, "channels": Divisor(channels)}, taps)
        target = out.permute(last).narrow(-1, left, width)
        epilogue = formula("sum + bias", sum=Result(), bias=bias.narrow(0, left, width)) if bias else None
        for top in range(0, tiles, rows):
            height = min(rows, tiles - top)
            inputs, products = part(0, height, depth), part(2, height, width)
            if not left or rows < tiles:
                unpack = f"unpack_{storage(image.dtype).name}"
                _transform(plan, "inputs", height * depth, patches | {"first_tile": top}, inputs, UNPACK=unpack)
            problem = Problem(_POINTS, height, width, depth)
            gemm(plan, FMA, strided(inputs, 1), strided(taps, 1), problem, products, kind=_KIND)
            places: dict[str, Argument] = {
                "products": Read(products),
                "channels": Divisor(width),
                "first_tile": top,
                "tiles": [Divisor(size) for size in grid[:2]],
                "sizes": out.shape[:-3:-1],
            }
            _transform(plan, "outputs", height * width, places, target, epilogue, partial=rows < tiles)
