"""Plans flash attention in either tier."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from ..core.arguments import Argument, Divisor, Index, Read
from ..core.expression import Expression
from ..core.integers import ceil_div
from ..core.kernel import Kernel
from ..core.plan import Plan
from ..core.source import Define
from ..core.view import View
from ..gemm.engines import Engine
from ..gemm.loader import strided
from . import blocks
from .workgroup import Block, for_block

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
    score_scales: View | None = None
    """[*batch, 1, 1]: what descales the scores, where queries and keys were scaled into fp16."""


def flash(
    plan: Plan,
    engine: Engine,
    problem: Attention,
    out: View,
    heads: int,
    epilogue: Expression | None = None,
    block: Block | None = None,
) -> None:
    """`out` is [batch, queries, heads, size]. `block` overrides the choice, for tuning."""
    query, key, value, mask = problem.query, problem.key, problem.value, problem.mask
    *batch, queries, qk_size = query.shape
    keys, v_size = value.shape[-2:]
    block = block or blocks.choose(plan, engine, qk_size, v_size)
    workgroup, query_tiles = for_block(plan, engine, block, qk_size, v_size), ceil_div(queries, block.m)

    arguments: dict[str, Argument] = {
        "queries": queries,
        "keys": keys,
        "query_tiles": Divisor(query_tiles),
        "heads": Divisor(heads),
        "scale": float(problem.scale),
    }
    defines: dict[str, Define] = {
        "QK_SIZE": qk_size,
        "V_SIZE": v_size,
        "CAUSAL": problem.causal,
        "MASK": 0,
        "DESCALES": False,
    }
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
    if problem.score_scales is not None:
        arguments["score_scales"], defines["DESCALES"] = Read(problem.score_scales), True
    operations = 2.0 * math.prod(batch) * query_tiles * block.m * keys * (qk_size + v_size)
    kernel = Kernel(
        _HERE / ("mma.comp" if engine.matrix_cores else "simt.comp"),
        "attention",
        f"attention {math.prod(batch)} of {queries}x{keys}x{qk_size}",
        groups=math.prod(batch) * query_tiles,
        cost=operations / engine.nominal_speed,
        arguments=arguments,
        defines=defines | workgroup.defines,
        threads=workgroup.threads,
        width=workgroup.widest_store,
        subgroup_size=workgroup.subgroup_size,
    )
    plan.launch(kernel, out, epilogue)
