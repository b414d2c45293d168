"""What a workgroup of flash attention needs: its threads, and the layout of its shared memory, in quads."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..core.integers import ceil_div, round_up
from ..core.plan import Plan
from ..core.source import Define
from ..gemm.engines import Engine
from ..gemm.loader import CHUNK
from ..gemm.workgroup import (
    QUAD_BYTES,
    Tile,
    Workgroup,
    chunk_length,
    coopmat_defines,
    for_tile,
    matrix_shape,
    staging,
)
from . import fragments

GROUP_KEYS, GROUP_ROWS = 64, 18
"""In int8, this many keys share the scales of V, and take this many rows of words: see pack_values.comp."""
LONGEST_TILE = 128  # of keys, in any block
_LARGEST_LIGHT_HEAD = 64  # up to here registers are not what limits the kernel on matrix cores


class Engines(NamedTuple):
    """They are the same, except in int8 on matrix cores, where P and V stay in 16 bits."""

    qk: Engine
    pv: Engine

    @property
    def rows_per_scale(self) -> int:
        """Of int8 queries and keys. A fragment of a matrix core has no more, and so takes one scale."""
        return 16 if self.qk.matrix_cores else 1


@dataclass(frozen=True, kw_only=True)
class MmaBlock:
    """A workgroup of `subgroups` takes m queries, and n keys at a time."""

    m: int
    n: int
    subgroups: int
    shared_queries: bool = False
    """Queries stay in shared memory and are loaded for each tile of keys, which spares their registers."""
    lean: bool = False
    """Spares registers at some cost in time: nothing is prefetched."""
    prefetches_both: bool = False
    """The opposite: the next keys and values are both held in registers throughout."""
    v_parts: int = 1
    """This many subgroups take the same queries, and share out the columns of their outputs."""


@dataclass(frozen=True)
class SimtBlock:
    tile: Tile
    """Of the scores: m queries by n keys."""
    slice: int = 16
    """How many words of each row of P are multiplied by V at a time."""
    lean: bool = False

    @property
    def m(self) -> int:
        return self.tile.m

    @property
    def n(self) -> int:
        return self.tile.n


Block = MmaBlock | SimtBlock


def for_block(plan: Plan, engines: Engines, block: Block, qk_size: int, v_size: int) -> Workgroup:
    if isinstance(block, MmaBlock):
        return _mma(plan, engines, block, qk_size, v_size)
    return _simt(plan, engines, block, v_size)


def _mma(plan: Plan, engines: Engines, block: MmaBlock, qk_size: int, v_size: int) -> Workgroup:
    """Q if it stays, K, V, and each subgroup's scratch. Otherwise Q passes through the start beforehand.

    Rows end in a spare quad.
    """
    adapter, shape, qk_chunk = (
        plan.adapter,
        matrix_shape(plan.adapter, engines.qk),
        chunk_length(plan.adapter, engines.qk),
    )
    k_chunks, v_chunks = round_up(qk_size, shape.k) // qk_chunk, round_up(v_size, shape.n * block.v_parts) // CHUNK
    v_rows, v_pitch = (block.n, v_chunks + 1) if adapter.transposing_loads else (v_chunks * CHUNK, block.n // CHUNK + 1)
    k_start = block.m * (k_chunks + 1) if block.shared_queries else 0
    v_start = k_start + block.n * (k_chunks + 1)
    scratch_start, (staged, strip) = v_start + v_rows * v_pitch, staging(shape, 1)
    quads = max(scratch_start + block.subgroups * staged, block.subgroups // block.v_parts * shape.m * (k_chunks + 1))
    (in_registers, slots), p_pitch = fragments.layout(plan, engines.pv), shape.n + CHUNK
    coordinates, staged_p = shape.m * shape.n, 0 if in_registers else shape.m * p_pitch
    layout: dict[str, Define] = {
        "INT8": engines.qk.is_int8,
        "CHUNK": qk_chunk,
        "MMA_K": shape.k,
        "SLOT_OF_ELEMENTS": ", ".join(map(str, slots)),
        "FIRST_IN_SLOTS": ", ".join(str(slots.index(slot)) for slot in range(max(slots) + 1)),
        "TILE_M": block.m,
        "TILE_N": block.n,
        "K_CHUNKS": k_chunks,
        "K_PITCH": k_chunks + 1,
        "SPLITS_LOOP": v_size > _LARGEST_LIGHT_HEAD and adapter.kind != "cpu" and not block.lean,
        "K_START": k_start,
        "SHARED_QUERIES": block.shared_queries,
        "LEAN": block.lean,
        "PREFETCHES_BOTH": block.prefetches_both,
        "V_PARTS": block.v_parts,
        "COPIES_CARRIED_MATRICES": adapter.copies_carried_matrices,
        "ROUNDS_TO_BF16": adapter.rounds_to_bf16,
        "V_CHUNKS": v_chunks,
        "V_PITCH": v_pitch,
        "V_START": v_start,
        "SCRATCH_START": scratch_start,
        "SHARED_QUADS": quads,
        "COORDINATES": coordinates,
        "P_IN_REGISTERS": in_registers,
        "P_PITCH": p_pitch,
        "STAGED_P_HALVES": staged_p,
        "TRANSPOSING_LOADS": adapter.transposing_loads,
    }
    return Workgroup(
        threads=block.subgroups * adapter.matrix_subgroup_size,
        shared_quads=quads + ceil_div(4 * coordinates + 2 * block.subgroups * staged_p, QUAD_BYTES),
        accumulators=block.m * (block.v_parts * block.n + v_size),
        widest_store=8,
        defines=engines.pv.defines | coopmat_defines(adapter, engines.pv) | strip | layout,
        subgroup_size=adapter.matrix_subgroup_size,
    )


def _simt(plan: Plan, engines: Engines, block: SimtBlock, v_size: int) -> Workgroup:
    """The tiles of Q and K take turns with a slice of P, as [word][query], and of V, as [word][column]."""
    tile, scores = block.tile, for_tile(plan.adapter, engines.qk, block.tile)
    columns = round_up(v_size, tile.workers_n)
    p_pitch, v_pitch = tile.m // 4 + 1, ceil_div(columns, 4)
    assert LONGEST_TILE % tile.n == 0
    at_once = GROUP_KEYS // 4 if engines.pv.is_int8 else block.slice
    v_rows = block.slice // at_once * GROUP_ROWS if engines.pv.is_int8 else block.slice
    quads = max(scores.shared_quads, block.slice * p_pitch + v_rows * v_pitch)
    layout: dict[str, Define] = {
        "VALUES": Path(__file__).with_name("int8_values.glsl" if engines.pv.is_int8 else "float_values.glsl"),
        "GROUP_KEYS": GROUP_KEYS,
        "GROUP_ROWS": GROUP_ROWS,
        "SLICE": block.slice,
        "WORDS_AT_ONCE": at_once,
        "LEAN": block.lean,
        "OWN_OUTPUTS": columns // tile.workers_n,
        "P_PITCH": p_pitch,
        "V_PITCH": v_pitch,
        "V_START": block.slice * p_pitch,
        "SHARED_QUADS": quads,
    }
    return Workgroup(
        threads=scores.threads,
        shared_quads=quads,
        accumulators=tile.m * (tile.n + columns),
        widest_store=4 if v_size % (4 * tile.workers_n) == 0 else 1,
        defines=scores.defines | layout,
    )
