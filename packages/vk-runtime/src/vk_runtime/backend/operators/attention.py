"""Scaled dot-product attention."""

import math

import numpy
import torch

from ...kernels.attention.blocks import LARGEST_HEAD
from ...kernels.attention.flash import Attention, flash
from ...kernels.attention.single import single_query
from ...kernels.attention.unfused import unfused
from ...kernels.core.expression import formula
from ...kernels.core.integers import round_up
from ...kernels.core.plan import Plan
from ...kernels.core.storage import require_floats
from ...kernels.core.view import Unsupported, View
from ...kernels.gemm import engines, scaling
from ...kernels.gemm.loader import CHUNK, is_aligned
from ..registry import aten, plans


def _aligned(plan: Plan, view: View) -> View:
    """The view, or a copy whose last dimension is adjacent and padded with zeros to whole chunks."""
    if is_aligned(view):
        return view
    size = view.shape[-1]
    padded = plan.empty((*view.shape[:-1], round_up(size, CHUNK)), view.dtype)
    plan.elementwise(padded.narrow(-1, 0, size), view)
    plan.elementwise(padded.narrow(-1, size, -size % CHUNK), plan.scalar(0.0))
    return padded


@plans(aten.scaled_dot_product_attention.default)
def attention(
    plan: Plan,
    query: View,
    key: View,
    value: View,
    attn_mask: View | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> View:
    views = (query, key, value)
    require_floats(*(view.dtype for view in views))
    if dropout_p or (scale is not None and scale <= 0):
        raise Unsupported("dropout, or a scale that is not positive")
    if min(view.rank for view in views) < 2 + enable_gqa or not all(view.count for view in views):
        raise Unsupported("empty or invalid arguments")
    (queries, qk_size), (keys, v_size) = query.shape[-2:], value.shape[-2:]
    repeats = query.shape[-3] // key.shape[-3] if enable_gqa else 1
    grouped = repeats > 1
    if grouped and not query.shape[-3] == repeats * key.shape[-3] == repeats * value.shape[-3]:
        raise Unsupported("keys and values are grouped differently")
    try:
        batch = numpy.broadcast_shapes(
            query.shape[:-2], *((*view.shape[:-3], 1) if grouped else view.shape[:-2] for view in (key, value))
        )
    except ValueError:
        raise Unsupported("invalid arguments") from None
    mask = attn_mask and attn_mask.expand((*batch, queries, keys))
    if key.shape[-2:] != (keys, qk_size) or (
        mask and (is_causal or mask.dtype not in (torch.bool, torch.float32, query.dtype))
    ):
        raise Unsupported("invalid arguments")

    def by_group(view: View) -> View:
        return view.split(-3, view.shape[-3] // repeats, repeats) if grouped else view

    def broadcast(query: View, key: View, value: View) -> list[View]:
        query = by_group(query.expand((*batch, *query.shape[-2:])))
        shared = (view.unsqueeze(-3) if grouped else view for view in (key, value))
        return [query, *(view.expand((*query.shape[:-2], *view.shape[-2:])) for view in shared)]

    # As on other devices, heads lie inside queries, so that joining them afterwards copies nothing.
    order = (0, 2, 1, 3) if len(batch) == 2 else tuple(range(len(batch) + 2))
    out = plan.empty((*batch, queries, round_up(v_size, CHUNK)), query.dtype, order)
    is_flash, score_scales, epilogue = max(qk_size, v_size) <= LARGEST_HEAD, None, None
    engine = engines.choose(plan, query.dtype, "attention", min(queries, keys) * is_flash)
    if engine.scales(query.dtype):
        views, scales = zip(
            *(scaling.in_fp16(plan, view, [view.rank - 2, view.rank - 1]) for view in views), strict=True
        )
        query_scales, key_scales, value_scales = broadcast(*scales)
        score_scales = plan.elementwise(
            plan.empty(key_scales.shape, torch.float32), formula("q * k", q=query_scales, k=key_scales)
        )
        epilogue = scaling.descaled(None, plan.reshape(value_scales, (*batch, 1, 1)).permute(order))

    query, key, value = broadcast(*(_aligned(plan, view) for view in views))
    problem = Attention(
        query, key, value, mask and by_group(mask), is_causal, scale or 1 / math.sqrt(qk_size), score_scales
    )
    if queries == 1 and not mask and not is_causal:
        single_query(plan, query, key, value, problem.scale, out)
    elif is_flash:
        flash(plan, engine, problem, out.permute(order), batch[1] if len(batch) == 2 else 1, epilogue)
    else:
        unfused(plan, engine, problem, by_group(out))
    if out.shape[-1] == v_size:
        return out
    return plan.elementwise(plan.empty((*batch, queries, v_size), out.dtype, order), out.narrow(-1, 0, v_size))
