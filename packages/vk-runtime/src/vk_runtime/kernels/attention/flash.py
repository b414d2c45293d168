"""Plans flash attention in either tier."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from ..core import spills
from ..core.arguments import Argument, Divisor, Index, Read
from ..core.expression import Expression
from ..core.integers import ceil_div
from ..core.kernel import Kernel
from ..core.plan import Plan
from ..core.source import Define
from ..core.view import View
from ..gemm.loader import strided
from ..gemm.quantize import int8_loader
from . import blocks
from .workgroup import Block, Engines, for_block

KIND, INT8_KIND = "attention", "int8 attention"
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Attention:
    """The views are [*batch, rows, size], broadcast to one batch shape, and the first three are aligned."""

    query: View
    key: View
    value: View
    """As int8.packed_values() leaves it, if it is multiplied in int8."""
    mask: View | None
    causal: bool
    scale: float
    qk_scales: tuple[View, View] | None = None
    """What queries and keys must be multiplied by: [*batch, 1, 1] or, in int8, one for every few rows."""


def _block(plan: Plan, engines: Engines, qk_size: int, v_size: int, masked: bool) -> Block:
    def probe(trial: Plan, block: Block) -> None:
        qk, v = trial.empty((1, 1024, qk_size), engines.qk.operand), trial.empty((1, 1024, v_size), engines.pv.operand)
        scales = trial.empty((1, 1024, 1), torch.float32)
        out = trial.empty(v.shape, torch.float16 if engines.pv.is_int8 else v.dtype)
        if engines.pv.is_int8:
            v = trial.empty((1, 1024, 4 * v_size), torch.int8)
        problem = Attention(qk, qk, v, None, False, 1.0, (scales, scales) if engines.qk.is_int8 else None)
        flash(trial, engines, problem, out, 1, block=block)

    ranked = blocks.ranked(plan, engines, qk_size, v_size, masked)
    return spills.first_in_registers(plan, (engines, qk_size, v_size), ranked, probe)


def flash(
    plan: Plan,
    engines: Engines,
    problem: Attention,
    out: View,
    heads: int,
    epilogue: Expression | None = None,
    block: Block | None = None,
) -> None:
    """`out` is [batch, queries, heads, size]. `block` overrides the choice, for tuning."""
    query, key, value, mask = problem.query, problem.key, problem.value, problem.mask
    *batch, queries, qk_size = query.shape
    keys, v_size = key.shape[-2], out.shape[-1]
    block = block or _block(plan, engines, qk_size, v_size, mask is not None)
    workgroup, query_tiles = for_block(plan, engines, block, qk_size, v_size), ceil_div(queries, block.m)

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
        "INT8_VALUES": engines.pv.is_int8,
        "DESCALES": problem.qk_scales is not None,
    }
    for name, view in {"q": query, "k": key, "v": value}.items():
        loader = int8_loader(view) if view.dtype == torch.int8 else strided(view, len(batch))
        arguments |= loader.named_arguments(name)
        defines |= loader.named_defines(name)
    if mask is not None:
        arguments |= {
            "mask": Read(mask.strided((), ())),
            "mask_heads": Index.of(batch, mask.strides[:-2]),
            "mask_strides": mask.strides[-2:],
        }
        defines["MASK"] = 1 if mask.dtype == torch.bool else 2
    if problem.qk_scales is not None:
        defines["ROWS_PER_SCALE"] = engines.rows_per_scale
        for name, scales in zip("qk", problem.qk_scales, strict=True):
            arguments[f"{name}_scales"] = Read(scales.strided((), ()))
            arguments[f"{name}_scale_heads"] = Index.of(batch, scales.strides[:-2])
    kind = INT8_KIND if engines.qk.is_int8 else KIND
    operations = 2.0 * math.prod(batch) * query_tiles * block.m * keys * (qk_size + v_size)
    kernel = Kernel(
        _HERE / ("mma.comp" if engines.qk.matrix_cores else "simt.comp"),
        kind,
        f"{kind} {math.prod(batch)} of {queries}x{keys}x{qk_size}",
        groups=math.prod(batch) * query_tiles,
        cost=operations / engines.pv.nominal_speed,
        arguments=arguments,
        defines=defines | workgroup.defines,
        threads=workgroup.threads,
        width=workgroup.widest_store,
        subgroup_size=workgroup.subgroup_size,
    )
    plan.launch(kernel, out, epilogue)
