"""What a workgroup of flash attention needs: its threads, and the layout of its shared memory, in quads."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..core.integers import ceil_div, round_up
from ..core.kernel import Kernel
from ..core.plan import Plan
from ..gemm.engines import Engine
from ..gemm.loader import CHUNK
from ..gemm.workgroup import QUAD_BYTES, Tile, Workgroup, coopmat_defines, for_tile, matrix_shape, staging


@dataclass(frozen=True, kw_only=True)
class MmaBlock:
    """A workgroup of `subgroups` takes m queries, and n keys at a time."""

    m: int
    n: int
    subgroups: int


@dataclass(frozen=True)
class SimtBlock:
    tile: Tile
    """Of the scores: m queries by n keys."""
    slice: int = 16
    """How many words of each row of P are multiplied by V at a time."""

    @property
    def m(self) -> int:
        return self.tile.m


Block = MmaBlock | SimtBlock


def for_block(plan: Plan, engine: Engine, block: Block, qk_size: int, v_size: int) -> Workgroup:
    if isinstance(block, MmaBlock):
        return _mma(plan, engine, block, qk_size, v_size)
    return _simt(plan, engine, block, v_size)


def _p_in_registers(plan: Plan, engine: Engine) -> bool:
    """Whether an accumulator can become an A fragment element by element. Drivers do not say, so a kernel looks."""
    facts, size = plan.target.facts, plan.adapter.matrix_subgroup_size
    if ("P in registers", engine) not in facts:
        probe, (quads, strip) = Plan(plan.target), staging(matrix_shape(plan.adapter, engine), 1)
        defines = coopmat_defines(plan.adapter, engine) | strip | {"SHARED_QUADS": quads}
        kernel = Kernel(Path(__file__).with_name("layout_probe.comp"), "attention", "layout probe", 1, 0.0, {}, defines)
        probe.launch(replace(kernel, threads=size, subgroup_size=size), answer := probe.empty((), torch.float32))
        facts["P in registers", engine] = bool(probe.fetch(answer))
    return facts["P in registers", engine]


def _mma(plan: Plan, engine: Engine, block: MmaBlock, qk_size: int, v_size: int) -> Workgroup:
    """K, then V, then each subgroup's scratch. Q passes through the start beforehand. Rows end in a spare quad."""
    adapter, shape = plan.adapter, matrix_shape(plan.adapter, engine)
    k_chunks, v_chunks = round_up(qk_size, shape.k) // CHUNK, round_up(v_size, shape.n) // CHUNK
    v_rows, v_pitch = (block.n, v_chunks + 1) if adapter.transposing_loads else (v_chunks * CHUNK, block.n // CHUNK + 1)
    v_start = block.n * (k_chunks + 1)
    scratch_start, (staged, strip) = v_start + v_rows * v_pitch, staging(shape, 1)
    quads = max(scratch_start + block.subgroups * staged, block.subgroups * shape.m * (k_chunks + 1))
    in_registers, p_pitch = _p_in_registers(plan, engine), shape.n + CHUNK
    coordinates, staged_p = shape.m * shape.n, 0 if in_registers else shape.m * p_pitch
    layout = {
        "TILE_M": block.m,
        "TILE_N": block.n,
        "K_CHUNKS": k_chunks,
        "K_PITCH": k_chunks + 1,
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
        accumulators=block.m * (block.n + v_size),
        widest_store=8,
        defines=engine.defines | coopmat_defines(adapter, engine) | strip | layout,
        subgroup_size=adapter.matrix_subgroup_size,
    )


def _simt(plan: Plan, engine: Engine, block: SimtBlock, v_size: int) -> Workgroup:
    """The tiles of Q and K take turns with a slice of P, as [word][query], and of V, as [word][column]."""
    tile, scores = block.tile, for_tile(plan.adapter, engine, block.tile)
    columns = round_up(v_size, tile.workers_n)
    p_pitch, v_pitch = tile.m // 4 + 1, ceil_div(columns, 4)
    quads = max(scores.shared_quads, block.slice * (p_pitch + v_pitch))
    layout = {
        "SLICE": block.slice,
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
