"""Linear layers and matrix products."""

import math

from ...kernels.core.expression import Expression, Result, formula
from ...kernels.core.plan import Plan
from ...kernels.core.storage import FLOATS, require_floats
from ...kernels.core.view import Unsupported, View
from ...kernels.gemm import scaling
from ...kernels.gemm.gemm import gemm
from ...kernels.gemm.loader import lined_up, strided
from ...kernels.gemm.tiles import Problem
from ..registry import aten, plans
from .algebra import plain_product


@plans(aten.linear.default)
def linear(plan: Plan, source: View, weight: View, bias: View | None = None) -> View:
    require_floats(*(view.dtype for view in (source, weight, bias) if view))
    if weight.rank != 2 or source.shape[-1:] != weight.shape[1:]:
        raise Unsupported("invalid arguments")
    out = plan.empty((*source.shape[:-1], weight.shape[0]), source.dtype)
    problem = Problem(1, math.prod(source.shape[:-1]), *weight.shape)
    _by_rows(plan, source, weight, problem, out, formula("sum + bias", sum=Result(), bias=bias) if bias else None)
    return out


def _by_rows(plan: Plan, a: View, b: View, problem: Problem, out: View, value: Expression | None) -> None:
    """`b` is [*batch, columns, depth], and `a` has the same batch."""
    if problem.depth and scaling.pays(plan, a.dtype, "linear", min(problem.rows, problem.columns)):
        (a, row_units), (b, column_units) = (scaling.in_fp16(plan, view, [view.rank - 1]) for view in (a, b))
        value = scaling.descaled(value, row_units, column_units.move(-1, -2))
    a, b = lined_up(plan, a, problem.columns), lined_up(plan, b, problem.rows)
    gemm(plan, strided(a, b.rank - 2), strided(b, b.rank - 2), problem, a.dtype, out, value)


def _multiply(plan: Plan, left: View, right: View, rank: int, value: Expression | None = None) -> View:
    batch = left.shape[:-2]
    if not left.rank == right.rank == rank or right.shape[:-1] != (*batch, left.shape[-1]):
        raise Unsupported("invalid arguments")
    if left.dtype not in FLOATS:
        return plain_product(plan, left, right)
    require_floats(left.dtype, right.dtype)
    problem = Problem(math.prod(batch), left.shape[-2], right.shape[-1], left.shape[-1])
    out = plan.empty((*batch, problem.rows, problem.columns), left.dtype)
    _by_rows(plan, left, lined_up(plan, right, problem.rows, transposed=True), problem, out, value)
    return out


def _scaled_sum(plan: Plan, addend: View, left: View, beta: float, alpha: float) -> Expression:
    require_floats(addend.dtype, left.dtype)
    scaled = formula("alpha * sum", alpha=plan.scalar(alpha), sum=Result())
    return formula("beta * addend + scaled", beta=plan.scalar(beta), addend=addend, scaled=scaled) if beta else scaled


@plans(aten.mm.default)
def mm(plan: Plan, left: View, right: View) -> View:
    return _multiply(plan, left, right, 2)


@plans(aten.bmm.default)
def bmm(plan: Plan, left: View, right: View) -> View:
    return _multiply(plan, left, right, 3)


@plans(aten.addmm.default)
def addmm(plan: Plan, addend: View, left: View, right: View, *, beta: float = 1, alpha: float = 1) -> View:
    return _multiply(plan, left, right, 2, _scaled_sum(plan, addend, left, beta, alpha))


@plans(aten.baddbmm.default)
def baddbmm(plan: Plan, addend: View, left: View, right: View, *, beta: float = 1, alpha: float = 1) -> View:
    return _multiply(plan, left, right, 3, _scaled_sum(plan, addend, left, beta, alpha))


@plans(aten.mv.default)
def mv(plan: Plan, matrix: View, vector: View) -> View:
    if (matrix.rank, vector.rank) != (2, 1):
        raise Unsupported("invalid arguments")
    return linear(plan, vector, matrix)


@plans(aten.dot.default)
def dot(plan: Plan, left: View, right: View) -> View:
    if (left.rank, right.rank) != (1, 1):
        raise Unsupported("invalid arguments")
    return linear(plan, left, right.unsqueeze(0)).strided((), ())
