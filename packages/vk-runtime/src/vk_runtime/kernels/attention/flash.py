"""Plans flash attention in either tier."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..core import tuned
from ..core.arguments import Argument, Divisor, Index, Read
from ..core.expression import Expression
from ..core.kernel import Kernel
from ..core.plan import Plan
from ..core.source import Define
from ..core.view import View
from ..gemm.engines import (
    Engine,
    Multiplier,
    cooperative_defines,
    engine_for,
    half_define,
    multiplier,
    strip_quads,
)
from ..gemm.loader import strided
from . import blocks
from .blocks import Block, MatrixBlock, PortableBlock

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
    score_units: View | None = None
    """[*batch, 1, 1]: what the products of rescaled queries and keys count in."""


def _sum_is_left(plan: Plan, dtype: torch.dtype) -> bool:
    """Whether weights can go from one product to the next in registers. Drivers do not say, so a kernel looks."""
    facts, size = plan.target.facts, plan.adapter.matrix_subgroup_size
    if ("sum is left", dtype) not in facts:
        probe = Plan(plan.target)
        defines = cooperative_defines(plan.adapter, dtype) | {"SHARED_QUADS": 1, "STRIP_TILES": 1}
        kernel = Kernel(_HERE / "layout_probe.comp", "attention", "layout probe", 1, 0.0, {}, defines, size)
        probe.launch(replace(kernel, subgroup_size=size), answer := probe.empty((), torch.float32))
        facts["sum is left", dtype] = bool(probe.fetch(answer))
    return facts["sum is left", dtype]


def _matrix(plan: Plan, block: MatrixBlock, depth: int, values: int, dtype: torch.dtype) -> Multiplier:
    adapter, shape = plan.adapter, plan.adapter.matrix_shape
    assert shape is not None
    key_pitch, value_pitch = (-(-size // shape.n) * shape.n // 8 + 1 for size in (depth, values))
    held = block.keys * value_pitch if adapter.transposing_loads else (value_pitch - 1) * (block.keys + 8)
    walked = block.keys * key_pitch + held + block.subgroups * strip_quads(adapter, 1)
    quads = max(walked, block.subgroups * shape.m * key_pitch)
    direct = _sum_is_left(plan, dtype)
    others = shape.m * (shape.n + block.subgroups) // 4
    others += 0 if direct else block.subgroups * shape.m * (shape.n + 8) // 8
    defines = cooperative_defines(adapter, dtype) | {
        "ROWS": block.rows,
        "KEYS": block.keys,
        "DEPTH": depth,
        "SUM_IS_LEFT": direct,
        "TRANSPOSING_LOADS": adapter.transposing_loads,
        "SHARED_QUADS": quads,
    }
    size = adapter.matrix_subgroup_size
    return Multiplier(block.subgroups * size, quads + others, block.rows * (block.keys + values), 8, defines, size)


def _portable(plan: Plan, engine: Engine, block: PortableBlock, depth: int, values: int) -> Multiplier:
    tile = block.tile
    scoring = multiplier(plan.adapter, engine, tile, torch.float16)
    width = 4 if values % (4 * tile.across) == 0 else 1
    padded = -(-values // tile.across) * tile.across
    quads = max(scoring.shared_quads, block.slice * (tile.rows // 4 + 1 + -(-padded // 4)))
    defines = scoring.defines | {"HEAD": depth, "SLICE": block.slice, "SHARED_QUADS": quads}
    return Multiplier(scoring.threads, quads, tile.rows * (tile.columns + padded), width, defines)


def arrange(plan: Plan, engine: Engine, block: Block, depth: int, values: int, dtype: torch.dtype) -> Multiplier:
    if isinstance(block, MatrixBlock):
        return _matrix(plan, block, depth, values, dtype)
    return _portable(plan, engine, block, depth, values)


def _choose(plan: Plan, engine: Engine, depth: int, values: int, dtype: torch.dtype) -> Block:
    """What tuning kept, or else the first that suits the device, or else the leanest."""
    size, adapter = max(depth, values), plan.adapter
    kept = tuned.recall(plan.target).get(blocks.subject(engine, size), {})
    listed = blocks.candidates(adapter, engine, size)
    suited = (block for block in listed if arrange(plan, engine, block, depth, values, dtype).suits(adapter))
    return next((block for block in listed if repr(block) in kept), None) or next(suited, listed[-1])


def flash(
    plan: Plan,
    problem: Attention,
    out: View,
    heads: int,
    epilogue: Expression | None = None,
    block: Block | None = None,
) -> None:
    """`out` is [batch, queries, heads, size]. `block` overrides the choice, for tuning."""
    query, key, value, mask = problem.query, problem.key, problem.value, problem.mask
    *batch, queries, depth = query.shape
    keys, values, dtype = key.shape[-2], value.shape[-1], query.dtype
    engine = engine_for(plan, dtype, "attention")
    block = block or _choose(plan, engine, depth, values, dtype)
    chosen, bands = arrange(plan, engine, block, depth, values, dtype), -(-queries // block.rows)

    arguments: dict[str, Argument] = {
        "queries": queries,
        "keys": keys,
        "blocks": Divisor(bands),
        "heads": Divisor(heads),
        "scale": float(problem.scale),
    }
    defines: dict[str, Define] = {"VALUES": values, "CAUSAL": problem.causal, "MASK": 0, "RESCALED": False}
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
    if problem.score_units is not None:
        arguments["score_units"], defines["RESCALED"] = Read(problem.score_units), True
    operations = 2.0 * math.prod(batch) * bands * block.rows * keys * (depth + values)
    kernel = Kernel(
        _HERE / ("matrix.comp" if engine is Engine.MATRIX else "portable.comp"),
        "attention",
        f"attention {math.prod(batch)} of {queries}x{keys}x{depth}",
        groups=math.prod(batch) * bands,
        cost=operations / engine.value,
        arguments=arguments,
        defines=defines | chosen.defines | half_define(dtype),
        threads=chosen.threads,
        width=chosen.widest,
        subgroup_size=chosen.subgroup_size,
    )
    plan.launch(kernel, out, epilogue)
