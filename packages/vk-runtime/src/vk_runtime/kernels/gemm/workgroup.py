"""What a workgroup needs for a tile on an engine: its threads, and the layout of its shared memory.

Shared memory is one array of quads (16 bytes). Every offset and pitch in it is worked out here, and GLSL receives them
as definitions.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from ...driver.adapter import Adapter, MatrixShape
from ..core.source import Define
from .engines import DOT2, PACKED_FP16, Engine
from .loader import CHUNK

QUAD_BYTES = 16
LONGEST_FP16_SUM = 64
_STAGING_QUADS = 1536  # what the epilogue may take of shared memory where the tiles need less


@dataclass(frozen=True, kw_only=True)
class Tile:
    """One workgroup computes m x n of the output, k at a time, on workers_m x workers_n workers.

    A worker is a thread or, on matrix cores, a subgroup.
    """

    m: int
    n: int
    k: int
    workers_m: int
    workers_n: int
    rolled: bool = False
    """Keeps the loop over k a loop, which compiles sooner."""


@dataclass(frozen=True, kw_only=True)
class Workgroup:
    threads: int
    shared_quads: int
    accumulators: int
    widest_store: int
    """The most consecutive results that a thread can hand to the epilogue."""
    defines: dict[str, Define]
    subgroup_size: int | None = None

    def fits(self, adapter: Adapter) -> bool:
        return self.shared_quads * QUAD_BYTES <= adapter.shared_memory and self.threads <= adapter.max_threads

    def leaves_room(self, adapter: Adapter) -> bool:
        """For another workgroup on its compute unit."""
        return self.shared_quads * QUAD_BYTES <= adapter.shared_memory_budget

    def suits(self, adapter: Adapter) -> bool:
        """Whether it may be chosen without having been timed."""
        registers = self.accumulators <= self.threads * adapter.accumulators_per_thread
        return self.fits(adapter) and self.leaves_room(adapter) and registers


def matrix_shape(adapter: Adapter, engine: Engine) -> MatrixShape:
    shape = adapter.int8_matrix_shape if engine.is_int8 else adapter.matrix_shape
    assert shape is not None
    return shape


def chunk_length(adapter: Adapter, engine: Engine) -> int:
    """The elements that a thread loads at once. On matrix cores they take one quad, where each fragment must start."""
    if not engine.is_int8:
        return CHUNK
    return min(QUAD_BYTES, matrix_shape(adapter, engine).k) if engine.matrix_cores else QUAD_BYTES


def coopmat_defines(adapter: Adapter, engine: Engine) -> dict[str, Define]:
    """What coopmat.glsl needs, beside the layout of shared memory."""
    shape = matrix_shape(adapter, engine)
    return {
        "MMA_M": shape.m,
        "MMA_N": shape.n,
        "MMA_K": shape.k,
        "SUBGROUP_SIZE": adapter.matrix_subgroup_size,
        "SUBGROUP_BARRIERS": adapter.subgroup_barriers,
        "LOADS_BY_LANE": adapter.loads_fragments_by_lane,
        "BF16_MATRIX": engine.operand == torch.bfloat16,
    }


def staging(shape: MatrixShape, fragments: int) -> tuple[int, dict[str, Define]]:
    """The quads in which one subgroup stages a strip of accumulator fragments, and their definitions."""
    pitch = fragments * shape.n // 4 + 1  # the spare quad keeps rows in different banks
    return shape.m * pitch, {"STRIP_FRAGMENTS": fragments, "STRIP_PITCH": pitch, "STRIP_QUADS": shape.m * pitch}


def for_tile(adapter: Adapter, engine: Engine, tile: Tile) -> Workgroup:
    defines: dict[str, Define] = {
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "WORKERS_M": tile.workers_m,
        "WORKERS_N": tile.workers_n,
        **engine.defines,
        "CHUNK": chunk_length(adapter, engine),
    }
    return (_mma if engine.matrix_cores else _simt)(adapter, engine, tile, defines)


def _simt(adapter: Adapter, engine: Engine, tile: Tile, defines: dict[str, Define]) -> Workgroup:
    """A tile lies as [chunk of k][word of the chunk][m or n], so that one load brings a word of four rows."""
    assert engine is not PACKED_FP16 or tile.k <= LONGEST_FP16_SUM
    length = chunk_length(adapter, engine)
    chunks, words = tile.k // length, length * engine.operand.itemsize // 4
    # Each chunk starts a few banks on from the last, so that threads store a row's chunks without conflict.
    skew = {1: 0, 2: 4}.get(chunks, 2)
    a_pitch, b_pitch = (words * size // 4 + skew for size in (tile.m, tile.n))
    defines |= {
        "ENGINE": Path(__file__).with_name("simt.glsl"),
        "A_PITCH": a_pitch,
        "B_PITCH": b_pitch,
        "B_START": chunks * a_pitch,
        "HALF_WORDS": engine.operand == torch.float16,
        "PACKED_FP16": engine is PACKED_FP16,
        "NATIVE_DOT2": engine is DOT2 and "shaderMixedFloatDotProductFloat16AccFloat32" in adapter.features,
        "K_LOOP": "[[dont_unroll]]" if tile.rolled else "[[unroll]]",
        "FEW_REGISTERS": adapter.few_registers,
    }
    return Workgroup(
        threads=tile.workers_m * tile.workers_n,
        shared_quads=chunks * (a_pitch + b_pitch),
        accumulators=tile.m * tile.n * (2 if engine is PACKED_FP16 else 1),
        widest_store=4,
        defines=defines,
    )


def _mma(adapter: Adapter, engine: Engine, tile: Tile, defines: dict[str, Define]) -> Workgroup:
    """A tile lies as [m or n][k]. After the last k, the same memory stages the accumulators for the epilogue."""
    shape, subgroups = matrix_shape(adapter, engine), tile.workers_m * tile.workers_n
    pitch = tile.k // chunk_length(adapter, engine) + 1  # the spare quad keeps rows in different banks
    quads = (tile.m + tile.n) * pitch
    fragments_n, room = tile.n // tile.workers_n // shape.n, max(quads, _STAGING_QUADS)
    strips = (count for count in (5, 4, 3, 2) if fragments_n % count == 0)
    staged, strip_defines = staging(shape, next((n for n in strips if subgroups * staging(shape, n)[0] <= room), 1))
    defines |= coopmat_defines(adapter, engine) | strip_defines
    defines |= {"ENGINE": Path(__file__).with_name("mma.glsl"), "PITCH": pitch, "B_START": tile.m * pitch}
    return Workgroup(
        threads=subgroups * adapter.matrix_subgroup_size,
        shared_quads=max(quads, subgroups * staged),
        accumulators=tile.m * tile.n,
        widest_store=8,
        defines=defines,
        subgroup_size=adapter.matrix_subgroup_size,
    )
