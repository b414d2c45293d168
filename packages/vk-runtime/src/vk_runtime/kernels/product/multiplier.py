"""The two ways to multiply tiles, and the definitions that each needs."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ...driver.adapter import Adapter
from ..core.plan import Plan
from ..core.source import Define

QUAD_BYTES = 16
MATRIX_SPEEDUP = 4.0
"""What matrix units gain at the least, for the estimate of a launch's time."""


@dataclass(frozen=True)
class Tile:
    """The part of the output that one workgroup computes, and how it is shared out."""

    rows: int
    columns: int
    depth: int
    down: int
    across: int
    """Threads in each direction or, on matrix units, subgroups."""
    stages: int = 1
    """Copies of the tiles in shared memory. A second saves a barrier in each step."""
    rolled: bool = False


def uses_matrix(plan: Plan, dtype: torch.dtype, kind: str) -> bool:
    adapter = plan.adapter
    offered = dtype == torch.float16 or (dtype == torch.bfloat16 and adapter.bf16_matrix)
    return adapter.matrix_shape is not None and offered and kind not in plan.target.portable_only


def uses_pairs(plan: Plan, dtype: torch.dtype) -> bool:
    return dtype == torch.float16 and plan.adapter.fp16_dot


def half_define(dtype: torch.dtype) -> dict[str, Define]:
    return {"HALF": "DTYPE_bf16" if dtype == torch.bfloat16 else "DTYPE_f16"}


def cooperative_defines(adapter: Adapter, dtype: torch.dtype) -> dict[str, Define]:
    assert adapter.matrix_shape is not None
    return {
        "MATRIX_ROWS": adapter.matrix_shape.rows,
        "MATRIX_SIDE": adapter.matrix_shape.columns,
        "SUBGROUP_SIZE": adapter.matrix_subgroup_size,
        "SUBGROUP_BARRIERS": adapter.subgroup_barriers,
        "BF16_MATRIX": dtype == torch.bfloat16,
    }


def strip_quads(adapter: Adapter, tiles: int) -> int:
    assert adapter.matrix_shape is not None
    return adapter.matrix_shape.rows * (tiles * adapter.matrix_shape.columns // 4 + 1)


@dataclass(frozen=True)
class Multiplier:
    threads: int
    shared_quads: int
    widest: int
    """The most consecutive results that a thread can emit."""
    defines: dict[str, Define]
    subgroup_size: int | None = None

    def fits(self, adapter: Adapter) -> bool:
        return self.shared_quads * QUAD_BYTES <= adapter.shared_memory and self.threads <= adapter.max_threads


def _tile_defines(tile: Tile, file: str) -> dict[str, Define]:
    return {
        "MULTIPLIER": Path(__file__).with_name(file),
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "DOWN": tile.down,
        "ACROSS": tile.across,
        "STAGES": tile.stages,
    }


def portable(adapter: Adapter, tile: Tile, pairs: bool) -> Multiplier:
    """`pairs` says that both operands are exact in fp16, and that packing them pays."""
    skew = 0 if tile.depth <= 8 else 4 if tile.depth <= 16 else 2
    quads = min(tile.stages, 2) * tile.depth // 8 * ((tile.rows + tile.columns) * (1 if pairs else 2) + 2 * skew)
    defines = _tile_defines(tile, "portable.glsl") | {
        "PAIRS": pairs,
        "FP16_DOT": adapter.fp16_dot,
        "CHUNK_LOOP": "[[dont_unroll]]" if tile.rolled else "[[unroll]]",
    }
    return Multiplier(tile.down * tile.across, quads, 4, defines)


def matrix(adapter: Adapter, tile: Tile, dtype: torch.dtype) -> Multiplier:
    assert adapter.matrix_shape is not None
    subgroups = tile.down * tile.across
    quads = min(tile.stages, 2) * (tile.rows + tile.columns) * (tile.depth // 8 + 1)
    side_by_side = tile.columns // tile.across // adapter.matrix_shape.columns
    strip = next(
        tiles
        for tiles in (5, 4, 3, 2, 1)
        if tiles == 1 or (side_by_side % tiles == 0 and subgroups * strip_quads(adapter, tiles) <= max(quads, 1536))
    )
    defines = _tile_defines(tile, "matrix.glsl") | cooperative_defines(adapter, dtype) | {"STRIP_TILES": strip}
    size = adapter.matrix_subgroup_size
    return Multiplier(subgroups * size, max(quads, subgroups * strip_quads(adapter, strip)), 8, defines, size)
