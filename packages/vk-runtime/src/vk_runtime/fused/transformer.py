"""Parts of a transformer block, each as one operator without the views around it."""

from typing import Any

from ..backend.operators.attention import attention
from ..backend.operators.formulas import REAL
from ..backend.planning import planned
from ..kernels.core.expression import Expression, formula
from ..kernels.core.notation import compute
from ..kernels.core.plan import Plan
from ..kernels.core.storage import Arithmetic, require_floats
from ..kernels.core.view import Unsupported, View

Projection = tuple[Any, ...]
"""A linear layer, as the arguments that follow its input."""


def split_heads(view: View, size: int) -> View:
    """[batch, tokens, heads * size] as [batch, heads, tokens, size]."""
    return view.split(-1, view.shape[-1] // size, size).move(2, 1)


def activated(activation: str, x: View) -> Expression:
    """`activation` is a row of the runtime's elementwise formulas, or "quick gelu"."""
    if activation == "quick gelu":
        gate = compute(REAL["sigmoid"], Arithmetic.FLOAT, self=formula("1.702 * x", x=x))
        return formula("x * gate", x=x, gate=gate)
    return compute(REAL[activation], Arithmetic.FLOAT, self=x)


def gated(plan: Plan, activation: str, gate: View, x: View) -> View:
    require_floats(gate.dtype, x.dtype)
    return plan.elementwise(plan.empty(x.shape, x.dtype), formula("x * gate", x=x, gate=activated(activation, gate)))


def attend_joined(plan: Plan, query: View, key: View, value: View, heads: int, mask: View | None = None) -> View:
    """The three, and the result, are [batch, tokens, heads * size]."""
    views = (query, key, value)
    if query.rank != 3 or any(view.rank != 3 or view.shape[::2] != query.shape[::2] for view in views):
        raise Unsupported("other shapes")
    if not query.count or query.shape[-1] % heads:
        raise Unsupported("invalid arguments")
    queries, keys, values = (split_heads(view, query.shape[-1] // heads) for view in views)
    out = attention(plan, queries, keys, values, mask)
    return plan.reshape(out.move(1, 2), query.shape)


joined_attention = planned(attend_joined)


@planned
def geglu(plan: Plan, both: View) -> View:
    """The first half of the last dimension, times the GELU of the second."""
    half = both.shape[-1] // 2
    return gated(plan, "gelu none", both.narrow(-1, half, half), both.narrow(-1, 0, half))
