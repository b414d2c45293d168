"""Plans flash attention in either tier."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..core.arguments import Argument, Divisor, Index, Read
from ..core.kernel import Kernel
from ..core.plan import Plan
from ..core.source import Define
from ..core.view import View
from ..product import multiplier
from ..product.loader import strided
from ..product.multiplier import Multiplier, Tile

LARGEST_HEAD = 256
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Attention:
    """The views are [*batch, rows, size], broadcast to one batch shape, and the first three are aligned."""

    query: View
    key: View
    value: View
    mask: View | None
    causal: bool
    scale: float


@dataclass(frozen=True)
class MatrixBlock:
    rows: int
    keys: int
    subgroups: int
    staggered: bool = False


@dataclass(frozen=True)
class PortableBlock:
    tile: Tile
    slice: int
    """How many keys meet their values at a time."""


Block = MatrixBlock | PortableBlock


def _sum_is_left(plan: Plan, dtype: torch.dtype) -> bool:
    """Whether weights can go from one product to the next in registers. Drivers do not say, so a kernel looks."""
    facts, size = plan.target.facts, plan.adapter.matrix_subgroup_size
    if ("sum is left", dtype) not in facts:
        probe = Plan(plan.target)
        defines = multiplier.cooperative_defines(plan.adapter, dtype) | {"SHARED_QUADS": 1, "STRIP_TILES": 1}
        kernel = Kernel(_HERE / "layout_probe.comp", "attention", "layout probe", 1, 0.0, {}, defines, size)
        probe.launch(replace(kernel, subgroup_size=size), answer := probe.empty((), torch.float32))
        facts["sum is left", dtype] = bool(probe.fetch(answer))
    return facts["sum is left", dtype]


def _matrix(plan: Plan, block: MatrixBlock, depth: int, values: int, dtype: torch.dtype) -> Multiplier:
    adapter, shape = plan.adapter, plan.adapter.matrix_shape
    assert shape is not None
    key_pitch, value_pitch = (-(-size // shape.columns) * shape.columns // 8 + 1 for size in (depth, values))
    walked = block.keys * (key_pitch + value_pitch) + block.subgroups * multiplier.strip_quads(adapter, 1)
    quads = max(walked, block.subgroups * shape.rows * key_pitch)
    direct = _sum_is_left(plan, dtype)
    others = shape.rows * (shape.columns + block.subgroups) // 4
    others += 0 if direct else block.subgroups * shape.rows * (shape.columns + 8) // 8
    defines = multiplier.cooperative_defines(adapter, dtype) | {
        "ROWS": block.rows,
        "KEYS": block.keys,
        "DEPTH": depth,
        "SUM_IS_LEFT": direct,
        "STAGGERED": block.staggered,
        "SHARED_QUADS": quads,
    }
    size = adapter.matrix_subgroup_size
    return Multiplier(block.subgroups * size, quads + others, 8, defines, size)


def _portable(plan: Plan, block: PortableBlock, depth: int, values: int, dtype: torch.dtype) -> Multiplier:
    tile = block.tile
    scoring = multiplier.portable(plan.adapter, tile, multiplier.uses_pairs(plan, dtype))
    width = 4 if values % (4 * tile.across) == 0 else 1
    padded = -(-values // tile.across) * tile.across
    quads = max(scoring.shared_quads, block.slice * (tile.rows // 4 + 1 + -(-padded // 4)))
    defines = scoring.defines | {"HEAD": depth, "SLICE": block.slice, "SHARED_QUADS": quads}
    return Multiplier(scoring.threads, quads, width, defines)


def _candidates(on_matrix: bool, size: int, software: bool) -> list[Block]:
    """The fastest first."""
    if software:
        return [MatrixBlock(32, 8, 4) if on_matrix else PortableBlock(Tile(32, 64, 8, 8, 16, rolled=True), 16)]
    if on_matrix:
        return [MatrixBlock(64, 64, 4), MatrixBlock(64, 32, 4), MatrixBlock(32, 16, 2)]
    if size <= 64:
        return [PortableBlock(Tile(128, 64, 8, 16, 8), 16)]
    return [PortableBlock(Tile(64, 128, 16, 16, 16), 16)]


def flash(plan: Plan, problem: Attention, out: View, heads: int, block: Block | None = None) -> None:
    """`out` is [batch, queries, heads, size]. `block` overrides the choice, for tuning."""
    query, key, value, mask = problem.query, problem.key, problem.value, problem.mask
    *batch, queries, depth = query.shape
    keys, values, dtype = key.shape[-2], value.shape[-1], query.dtype
    on_matrix = multiplier.uses_matrix(plan, dtype, "attention")
    for block in [block] if block else _candidates(on_matrix, max(depth, values), plan.adapter.kind == "cpu"):  # noqa: B020
        if isinstance(block, MatrixBlock):
            rows, chosen = block.rows, _matrix(plan, block, depth, values, dtype)
        else:
            rows, chosen = block.tile.rows, _portable(plan, block, depth, values, dtype)
        if chosen.fits(plan.adapter):
            break
    blocks = -(-queries // rows)

    arguments: dict[str, Argument] = {
        "queries": queries,
        "keys": keys,
        "blocks": Divisor(blocks),
        "heads": Divisor(heads),
        "scale": float(problem.scale),
    }
    defines: dict[str, Define] = {"VALUES": values, "CAUSAL": problem.causal, "MASK": 0}
    for name, view in {"q": query, "k": key, "v": value}.items():
        loader = strided(view, len(batch))
        arguments |= loader.named_arguments(name)
        defines |= loader.named_defines(name)
    if mask is not None:
        arguments |= {
            "mask": Read(mask.strided((), ())),
            "mask_heads": Index.of(batch, mask.strides[:-2]),
            "mask_strides": mask.strides[-2:],
        }
        defines["MASK"] = 1 if mask.dtype == torch.bool else 2
    operations = 2.0 * math.prod(batch) * blocks * rows * keys * (depth + values)
    kernel = Kernel(
        _HERE / ("matrix.comp" if on_matrix else "portable.comp"),
        "attention",
        f"attention {math.prod(batch)} of {queries}x{keys}x{depth}",
        groups=math.prod(batch) * blocks,
        cost=operations / (multiplier.MATRIX_SPEEDUP if on_matrix else 1),
        arguments=arguments,
        defines=defines | chosen.defines | multiplier.half_define(dtype),
        threads=chosen.threads,
        width=chosen.widest,
        subgroup_size=chosen.subgroup_size,
    )
    plan.launch(kernel, out)
