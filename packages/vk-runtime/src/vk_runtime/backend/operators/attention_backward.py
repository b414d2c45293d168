"""Attention under autograd, in memory linear in the sequence: the backward pass recomputes P, a band at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.core.expression import Expression, Result, formula
from ...kernels.core.notation import compute
from ...kernels.core.plan import Plan
from ...kernels.core.storage import FLOATS, Arithmetic
from ...kernels.core.view import View
from ...kernels.gemm.cost_model import Problem
from ...kernels.norm.rows import Mode, normalise_rows
from ...kernels.reduction.reduce import SUM, reduce
from .. import private
from ..planning import planned
from ..registry import aten, differentiates
from .matmul import _a_times_bt

MOST_SCORES = 1 << 24
"""In one band. Each takes about 12 bytes in 16 bits."""
_FEWEST_QUERIES = 128  # in a band, or adding to the gradients of K and V would be all the work
_ATTENTION = aten.scaled_dot_product_attention.default


@planned
def _band(plan: Plan, by_query: list[View], by_key: list[View], mask: View | None, scale: float, first: bool) -> None:
    """Writes dQ for these queries, and adds their share to dK and dV, or starts those if it is the `first`."""
    (q, out, d_out, d_q), (k, v, d_k, d_v) = by_query, by_key

    def multiply(a: View, b: View, target: View, epilogue: Expression | None = None) -> View:
        problem = Problem(math.prod(a.shape[:-2]), a.shape[-2], b.shape[-2], a.shape[-1])
        _a_times_bt(plan, a, b, problem, target, epilogue)
        return target

    shape, scaled = (*q.shape[:-1], k.shape[-2]), formula("s * scale", s=Result(), scale=plan.scalar(scale))
    masked: Expression = scaled
    if mask and mask.dtype == torch.bool:
        masked = compute("s if mask else -inf", Arithmetic.FLOAT, s=scaled, mask=mask)
    elif mask:
        masked = formula("s + bias", s=scaled, bias=mask)
    scores, p = multiply(q, k, plan.empty(shape, torch.float32), masked), plan.empty(shape, q.dtype)
    normalise_rows(plan, Mode.SAFE_SOFTMAX, scores, shape[-1], p, kind="attention")

    # Softmax's backward pass needs each row's sum of P * dP, which equals that of O * dO.
    delta = reduce(plan, d_out, [out.rank - 1], SUM, term="x * y", other=out)
    softmax_backward = formula("p * (dp - delta) * scale", p=p, dp=Result(), delta=delta, scale=plan.scalar(scale))
    d_scores = multiply(d_out, v, plan.empty(shape, q.dtype), softmax_backward)
    multiply(d_scores, k.move(-1, -2), d_q)
    for a, b, total in ((d_scores, q, d_k), (p, d_out, d_v)):
        multiply(a.move(-1, -2), b.move(-1, -2), total, None if first else formula("a + b", a=total, b=Result()))


def _backward(by_query: list[Tensor], by_key: list[Tensor], mask: Tensor | None, scale: float, causal: bool) -> None:
    """Splits the batch and the heads, and only then the queries."""
    *batch, queries, _ = by_query[0].shape
    keys, heads = by_key[0].shape[-2], math.prod(batch)
    if heads > 1 and heads * queries * keys > MOST_SCORES:
        dim = next(dim for dim, size in enumerate(batch) if size > 1)
        size = max(MOST_SCORES // (heads // batch[dim] * queries * keys), 1)
        for start in range(0, batch[dim], size):
            part = (*[slice(None)] * dim, slice(start, start + size))
            of_queries, of_keys = ([tensor[part] for tensor in side] for side in (by_query, by_key))
            _backward(of_queries, of_keys, None if mask is None else mask[part], scale, causal)
        return
    rows = queries if heads * queries * keys <= MOST_SCORES else max(MOST_SCORES // keys & -8, _FEWEST_QUERIES)
    for start in range(0, queries, rows):
        band = [tensor[..., start : start + rows, :] for tensor in by_query] if rows < queries else by_query
        visible = None if mask is None else mask[..., start : start + rows, :]
        if causal:
            visible = band[0].new_ones(band[0].shape[-2], keys, dtype=torch.bool).tril(start)
        _band(band, by_key, visible, scale, start == 0)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
        out = private.below_autograd(_ATTENTION, q, k, v, mask, 0.0, causal, scale=scale)
        ctx.save_for_backward(q, k, v, mask, out)
        ctx.causal, ctx.scale = causal, scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, out = ctx.saved_tensors
        if torch.is_grad_enabled():  # a gradient of this gradient is wanted
            inputs = [
                each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in (q, k, v)
            ]
            out = private.decompose(_ATTENTION, *inputs, mask, 0.0, ctx.causal, scale=ctx.scale)
            return *torch.autograd.grad(out, inputs, d_out, create_graph=True), None, None, None
        d_q, d_k, d_v = torch.empty_like(q), *(torch.empty_like(each, dtype=torch.float32) for each in (k, v))
        mask = None if mask is None else mask.expand(*q.shape[:-1], k.shape[-2])
        _backward([q, out, d_out, d_q], [k, v, d_k, d_v], mask, ctx.scale, ctx.causal)
        return d_q, d_k.to(k.dtype), d_v.to(v.dtype), None, None, None


@differentiates(_ATTENTION)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    inputs = q, k, v
    if dropout or (mask is not None and mask.requires_grad) or not q.dtype == k.dtype == v.dtype in FLOATS:
        return None
    if not all(each.numel() and each.dim() >= 2 + enable_gqa for each in inputs):
        return None
    if enable_gqa:
        k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        batch = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
        q, k, v = (each.expand(*batch, -1, -1) for each in (q, k, v))
    return _Attention.apply(q, k, v, mask, causal, q.shape[-1] ** -0.5 if scale is None else scale)
