"""The ways to multiply tiles, and the definitions that each needs."""

import enum
from dataclasses import dataclass
from pathlib import Path

import torch

from ...driver.adapter import Adapter
from ..core.plan import Plan
from ..core.source import Define

QUAD_BYTES = 16


class Engine(enum.Enum):
    """What does the multiplying. Each value is roughly its speed, for estimates of time."""

    PLAIN = 1
    PAIRS = 2
    """Two fp16 products and their fp32 sum in one instruction."""
    MATRIX = 5


def engine_for(plan: Plan, dtype: torch.dtype, kind: str) -> Engine:
    adapter = plan.adapter
    if kind in plan.target.portable_only:
        return Engine.PLAIN
    if adapter.matrix_shape and (dtype == torch.float16 or (dtype == torch.bfloat16 and adapter.bf16_matrix)):
        return Engine.MATRIX
    return Engine.PAIRS if dtype == torch.float16 and adapter.fp16_dot else Engine.PLAIN


@dataclass(frozen=True)
class Tile:
    """The part of the output that one workgroup computes, and how it is shared out."""

    rows: int
    columns: int
    depth: int
    down: int
    across: int
    """Threads in each direction or, on matrix units, subgroups."""
    rolled: bool = False
    """Shorter code, which compiles sooner."""


@dataclass(frozen=True)
class Multiplier:
    threads: int
    shared_quads: int
    sums: int
    """How many the workgroup holds in registers."""
    widest: int
    """The most consecutive results that a thread can emit."""
    defines: dict[str, Define]
    subgroup_size: int | None = None

    def fits(self, adapter: Adapter) -> bool:
        return self.shared_quads * QUAD_BYTES <= adapter.shared_memory and self.threads <= adapter.max_threads

    def suits(self, adapter: Adapter) -> bool:
        """Whether it may be chosen without having been timed."""
        return self.fits(adapter) and self.sums <= self.threads * adapter.accumulators_per_thread


def half_define(dtype: torch.dtype) -> dict[str, Define]:
    return {"HALF": "DTYPE_bf16" if dtype == torch.bfloat16 else "DTYPE_f16"}


def cooperative_defines(adapter: Adapter, dtype: torch.dtype) -> dict[str, Define]:
    assert adapter.matrix_shape is not None
    return {
        "MATRIX_ROWS": adapter.matrix_shape.m,
        "MATRIX_SIDE": adapter.matrix_shape.n,
        "SUBGROUP_SIZE": adapter.matrix_subgroup_size,
        "SUBGROUP_BARRIERS": adapter.subgroup_barriers,
        "BF16_MATRIX": dtype == torch.bfloat16,
    }


def strip_quads(adapter: Adapter, tiles: int) -> int:
    assert adapter.matrix_shape is not None
    return adapter.matrix_shape.m * (tiles * adapter.matrix_shape.n // 4 + 1)


def multiplier(adapter: Adapter, engine: Engine, tile: Tile, dtype: torch.dtype) -> Multiplier:
    defines: dict[str, Define] = {
        "MULTIPLIER": Path(__file__).with_name("matrix.glsl" if engine is Engine.MATRIX else "portable.glsl"),
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "DOWN": tile.down,
        "ACROSS": tile.across,
    }
    workers, sums = tile.down * tile.across, tile.rows * tile.columns
    if engine is not Engine.MATRIX:
        pairs = engine is Engine.PAIRS
        skew = 0 if tile.depth <= 8 else 4 if tile.depth <= 16 else 2
        quads = tile.depth // 8 * ((tile.rows + tile.columns) * (1 if pairs else 2) + 2 * skew)
        defines |= {
            "PAIRS": pairs,
            "FP16_DOT": pairs and "shaderMixedFloatDotProductFloat16AccFloat32" in adapter.features,
            "CHUNK_LOOP": "[[dont_unroll]]" if tile.rolled else "[[unroll]]",
        }
        return Multiplier(workers, quads, sums, 4, defines)

    assert adapter.matrix_shape is not None
    quads = (tile.rows + tile.columns) * (tile.depth // 8 + 1)
    side_by_side = tile.columns // tile.across // adapter.matrix_shape.n
    strip = next(
        tiles
        for tiles in (5, 4, 3, 2, 1)
        if tiles == 1 or (side_by_side % tiles == 0 and workers * strip_quads(adapter, tiles) <= max(quads, 1536))
    )
    defines |= cooperative_defines(adapter, dtype) | {"STRIP_TILES": strip}
    size = adapter.matrix_subgroup_size
    return Multiplier(workers * size, max(quads, workers * strip_quads(adapter, strip)), sums, 8, defines, size)
