"""Attention for heads too large for registers: two products and a softmax, over a bounded band of queries at a time.

With heads this large the products dwarf the traffic of the scores, which is all that flash attention saves.
"""

import math

import torch

from ..core.expression import Expression, Formula, Load, Result, formula
from ..core.plan import Plan
from ..core.storage import Arithmetic
from ..core.view import View
from ..gemm.engines import Engine, engine_for
from ..gemm.gemm import gemm
from ..gemm.loader import lined_up, strided
from ..gemm.tiles import Problem
from ..norm.rows import Mode, normalise_rows
from .flash import Attention

_MOST_SCORES = 1 << 24
_FEWEST_ROWS = 128
_LIFT = 2.0**14  # keeps small weights out of fp16's subnormal range


def banded(plan: Plan, problem: Attention, out: View) -> None:
    """`out` is [*batch, queries, size]."""
    query, mask = problem.query, problem.mask
    *batch, queries, depth = query.shape
    keys, dtype, rank = problem.key.shape[-2], query.dtype, len(batch)
    heads = math.prod(batch)
    band = max(1, _MOST_SCORES // (heads * keys * _FEWEST_ROWS)) * _FEWEST_ROWS
    weight_dtype = torch.float32 if engine_for(plan, dtype, "attention") is Engine.PLAIN else dtype
    key_loader = strided(problem.key, rank)
    value_loader = strided(lined_up(plan, problem.value.move(-2, -1), queries), rank)
    numbers = plan.table(torch.arange(max(queries, keys), dtype=torch.int32, device="cpu")) if problem.causal else None
    all_scores = plan.empty((heads * min(band, queries) * keys,), torch.float32)
    all_weights = plan.empty(all_scores.shape, weight_dtype)

    for top in range(0, queries, band):
        rows = min(band, queries - top)
        score: Expression = formula("sum * scale", sum=Result(), scale=plan.scalar(problem.scale))
        if mask is not None and mask.dtype == torch.bool:
            seen = Load(mask.narrow(-2, top, rows))
            score = Formula("seen ? score : -INFINITY", Arithmetic.FLOAT, {"seen": seen, "score": score})
        elif mask is not None:
            score = formula("score + mask", score=score, mask=mask.narrow(-2, top, rows))
        if numbers is not None:
            places = {"row": Load(numbers.narrow(0, top, rows).unsqueeze(1)), "key": Load(numbers.narrow(0, 0, keys))}
            score = Formula("key <= row ? score : -INFINITY", Arithmetic.FLOAT, {**places, "score": score})

        scores, weights = (
            view.narrow(0, 0, heads * rows * keys).split(0, *batch, rows, keys) for view in (all_scores, all_weights)
        )
        queries_here = strided(query.narrow(-2, top, rows), rank)
        gemm(plan, queries_here, key_loader, Problem(heads, rows, keys, depth), dtype, scores, score, "attention")
        lifted = formula(f"weight * {_LIFT}", weight=Result())
        normalise_rows(plan, Mode.SAFE_SOFTMAX, scores, keys, weights, lifted, kind="attention")
        gemm(
            plan,
            strided(weights, rank),
            value_loader,
            Problem(heads, rows, out.shape[-1], keys),
            weight_dtype,
            out.narrow(-2, top, rows),
            formula(f"sum * {1 / _LIFT}", sum=Result()),
            "attention",
        )
