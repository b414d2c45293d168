"""Linear layers and matrix multiplications."""

import math

from ...kernels.core.expression import Expression, Result, formula
from ...kernels.core.plan import Plan
from ...kernels.core.storage import FLOATS, require_floats
from ...kernels.core.view import Unsupported, View
from ...kernels.gemm import engines, int8, scaling
from ...kernels.gemm.cost_model import Problem
from ...kernels.gemm.gemm import gemm
from ...kernels.gemm.loader import lined_up, strided
from ...kernels.gemm.quantize import quantize
from ..registry import aten, plans
from .algebra import plain_product


@plans(aten.linear.default)
def linear(plan: Plan, source: View, weight: View, bias: View | None = None) -> View:
    require_floats(*(view.dtype for view in (source, weight, bias) if view))
    if weight.rank != 2 or source.shape[-1:] != weight.shape[1:]:
        raise Unsupported("invalid arguments")
    out = plan.empty((*source.shape[:-1], weight.shape[0]), source.dtype)
    problem = Problem(1, math.prod(source.shape[:-1]), *weight.shape)
    epilogue = formula("sum + bias", sum=Result(), bias=bias) if bias else None
    if engine := int8.choose(plan, source.dtype, problem, coarse=False):
        quantized = quantize(plan, strided(weight), (1, problem.n, problem.k))
        int8.linear(plan, engine, source, quantized, out, epilogue)
    else:
        _a_times_bt(plan, source, weight, problem, out, epilogue)
    return out


def _a_times_bt(plan: Plan, a: View, b: View, problem: Problem, out: View, epilogue: Expression | None) -> None:
    """`b` is [*batch, n, k], and `a` has the same batch."""
    engine = engines.choose(plan, a.dtype, "linear", problem.reuse, problem.operations)
    if engine.scales(a.dtype):
        (a, a_scales), (b, b_scales) = (scaling.in_fp16(plan, engine, view, [view.rank - 1]) for view in (a, b))
        epilogue = scaling.descaled(epilogue, a_scales, b_scales.move(-1, -2))
    a, b = lined_up(plan, a, problem.n), lined_up(plan, b, problem.m)
    gemm(plan, engine, strided(a, b.rank - 2), strided(b, b.rank - 2), problem, out, epilogue)


def _multiply(plan: Plan, a: View, b: View, rank: int, epilogue: Expression | None = None) -> View:
    batch = a.shape[:-2]
    if not a.rank == b.rank == rank or b.shape[:-1] != (*batch, a.shape[-1]):
        raise Unsupported("invalid arguments")
    if a.dtype not in FLOATS:
        return plain_product(plan, a, b)
    require_floats(a.dtype, b.dtype)
    problem = Problem(math.prod(batch), a.shape[-2], b.shape[-1], a.shape[-1])
    out = plan.empty((*batch, problem.m, problem.n), a.dtype)
    _a_times_bt(plan, a, lined_up(plan, b, problem.m, transposed=True), problem, out, epilogue)
    return out


def _scaled_sum(plan: Plan, addend: View, a: View, beta: float, alpha: float) -> Expression:
    require_floats(addend.dtype, a.dtype)
    scaled = formula("alpha * sum", alpha=plan.scalar(alpha), sum=Result())
    return formula("beta * addend + scaled", beta=plan.scalar(beta), addend=addend, scaled=scaled) if beta else scaled


@plans(aten.mm.default)
def mm(plan: Plan, a: View, b: View) -> View:
    return _multiply(plan, a, b, 2)


@plans(aten.bmm.default)
def bmm(plan: Plan, a: View, b: View) -> View:
    return _multiply(plan, a, b, 3)


@plans(aten.addmm.default)
def addmm(plan: Plan, addend: View, a: View, b: View, *, beta: float = 1, alpha: float = 1) -> View:
    return _multiply(plan, a, b, 2, _scaled_sum(plan, addend, a, beta, alpha))


@plans(aten.baddbmm.default)
def baddbmm(plan: Plan, addend: View, a: View, b: View, *, beta: float = 1, alpha: float = 1) -> View:
    return _multiply(plan, a, b, 3, _scaled_sum(plan, addend, a, beta, alpha))


@plans(aten.mv.default)
def mv(plan: Plan, matrix: View, vector: View) -> View:
    if (matrix.rank, vector.rank) != (2, 1):
        raise Unsupported("invalid arguments")
    return linear(plan, vector, matrix)


@plans(aten.dot.default)
def dot(plan: Plan, a: View, b: View) -> View:
    if (a.rank, b.rank) != (1, 1):
        raise Unsupported("invalid arguments")
    return linear(plan, a, b.unsqueeze(0)).strided((), ())
