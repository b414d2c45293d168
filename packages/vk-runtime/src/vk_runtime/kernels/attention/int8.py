"""Queries and keys in int8, as in SageAttention. The softmax, P and V stay as they are in exact attention."""

import math

from ..core.expression import formula
from ..core.plan import Plan
from ..core.view import View
from ..gemm import engines
from ..gemm.engines import DOT4, INT8_MATRIX, Engine
from ..gemm.loader import strided
from ..gemm.quantize import KIND as QUANTIZING
from ..gemm.quantize import quantize
from ..gemm.workgroup import matrix_shape
from ..reduction.reduce import SUM, reduce
from .flash import INT8_KIND, ROWS_PER_SCALE

HEAD_MULTIPLE = 32  # the longest K of any matrix core


def choose(plan: Plan, pv: Engine) -> Engine | None:
    """The int8 engine that can work beside `pv`, if it is the faster."""
    engine = INT8_MATRIX if pv.matrix_cores else DOT4
    if engine not in engines.usable(plan, INT8_KIND, QUANTIZING):
        return None
    if pv.matrix_cores and matrix_shape(plan.adapter, engine)[:2] != matrix_shape(plan.adapter, pv)[:2]:
        return None
    return engine if engines.policy(plan) == "always" or engines.speed(plan, engine) > engines.speed(plan, pv) else None


def quantized(plan: Plan, view: View, *, smoothed: bool) -> tuple[View, View]:
    """The codes and the scales of [*batch, rows, size].

    Keys are `smoothed`: they have much in common, which would use up their range. Subtracting their mean shifts all of
    a query's scores alike, so the softmax stays the same.
    """
    *batch, rows, size = view.shape
    mean = None
    if smoothed:
        total = plan.contiguous(reduce(plan, view, [view.rank - 2], SUM))
        mean = strided(plan.elementwise(total, formula("x / n", x=total, n=plan.scalar(rows))), len(batch))
    codes, scales, _ = quantize(
        plan,
        strided(view, len(batch)),
        (math.prod(batch), rows, size),
        rotation=64 if -size % 64 < HEAD_MULTIPLE else 16,
        rows_per_scale=ROWS_PER_SCALE,
        mean=mean,
        multiple=HEAD_MULTIPLE,
    )
    return plan.reshape(codes, (*batch, *codes.shape[1:])), plan.reshape(scales, (*batch, scales.shape[1], 1))
