"""Attention for heads too large for registers: two GEMMs and a softmax, over a bounded number of queries at a time.

With heads this large the GEMMs dwarf the traffic of the scores, which is all that flash attention saves.
"""

import math

import torch

from ..core.expression import Expression, Formula, Load, Result, formula
from ..core.plan import Plan
from ..core.storage import Arithmetic
from ..core.view import View
from ..gemm.cost_model import Problem
from ..gemm.engines import Engine
from ..gemm.gemm import gemm
from ..gemm.loader import lined_up, strided
from ..norm.rows import Mode, normalise_rows
from .flash import Attention

_MOST_SCORES = 1 << 24
_FEWEST_ROWS = 128
_P_SCALE = 2.0**14  # keeps small elements of P out of fp16's subnormal range


def unfused(plan: Plan, engine: Engine, problem: Attention, out: View) -> None:
    """`out` is [*batch, queries, size]."""
    query, mask = problem.query, problem.mask
    *batch, queries, qk_size = query.shape
    keys, rank = problem.key.shape[-2], len(batch)
    heads = math.prod(batch)
    at_once = max(1, _MOST_SCORES // (heads * keys * _FEWEST_ROWS)) * _FEWEST_ROWS
    key_loader = strided(problem.key, rank)
    value_loader = strided(lined_up(plan, problem.value.move(-2, -1), queries), rank)
    numbers = plan.table(torch.arange(max(queries, keys), dtype=torch.int32, device="cpu")) if problem.causal else None
    all_scores = plan.empty((heads * min(at_once, queries) * keys,), torch.float32)
    all_p = plan.empty(all_scores.shape, engine.operand)

    for top in range(0, queries, at_once):
        rows = min(at_once, queries - top)
        score: Expression = formula("sum * scale", sum=Result(), scale=plan.scalar(problem.scale))
        if mask is not None and mask.dtype == torch.bool:
            seen = Load(mask.narrow(-2, top, rows))
            score = Formula("seen ? score : -INFINITY", Arithmetic.FLOAT, {"seen": seen, "score": score})
        elif mask is not None:
            score = formula("score + mask", score=score, mask=mask.narrow(-2, top, rows))
        if numbers is not None:
            places = {"row": Load(numbers.narrow(0, top, rows).unsqueeze(1)), "key": Load(numbers.narrow(0, 0, keys))}
            score = Formula("key <= row ? score : -INFINITY", Arithmetic.FLOAT, {**places, "score": score})

        scores, p = (
            view.narrow(0, 0, heads * rows * keys).split(0, *batch, rows, keys) for view in (all_scores, all_p)
        )
        queries_here = strided(query.narrow(-2, top, rows), rank)
        gemm(plan, engine, queries_here, key_loader, Problem(heads, rows, keys, qk_size), scores, score, "attention")
        scaled = formula(f"p * {_P_SCALE}", p=Result())
        normalise_rows(plan, Mode.SAFE_SOFTMAX, scores, keys, p, scaled, kind="attention")
        gemm(
            plan,
            engine,
            strided(p, rank),
            value_loader,
            Problem(heads, rows, out.shape[-1], keys),
            out.narrow(-2, top, rows),
            formula(f"sum * {1 / _P_SCALE}", sum=Result()),
            "attention",
        )
