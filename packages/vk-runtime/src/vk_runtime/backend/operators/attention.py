"""Scaled dot-product attention."""

import contextlib
import functools
import math
from typing import Any

import numpy
import torch
from torch import Tensor

from ...kernels.attention import int8
from ...kernels.attention.blocks import LARGEST_HEAD
from ...kernels.attention.flash import Attention, flash
from ...kernels.attention.single import single_query
from ...kernels.attention.unfused import unfused
from ...kernels.attention.workgroup import Engines
from ...kernels.core.integers import round_up
from ...kernels.core.plan import Plan
from ...kernels.core.storage import require_floats
from ...kernels.core.view import Unsupported, View
from ...kernels.gemm import engines, scaling
from ...kernels.gemm.engines import Engine
from ...kernels.gemm.loader import CHUNK, is_aligned
from ..planning import planned
from ..registry import aten, plans
from ..tensors import is_ours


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
    allow_int8: bool = False,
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

    def for_queries(view: View) -> View:
        return by_group(view.expand((*batch, *view.shape[-2:])))

    def for_keys(view: View) -> View:
        if not grouped:
            return for_queries(view)
        return view.unsqueeze(-3).expand((*batch[:-1], batch[-1] // repeats, repeats, *view.shape[-2:]))

    # As on other devices, heads lie inside queries, so that joining them afterwards copies nothing.
    order = (0, 2, 1, 3) if len(batch) == 2 else tuple(range(len(batch) + 2))
    out = plan.empty((*batch, queries, round_up(v_size, CHUNK)), query.dtype, order)
    is_single = queries == 1 and not mask and not is_causal
    is_flash = not is_single and max(qk_size, v_size) <= LARGEST_HEAD
    operations = 2 * math.prod(batch) * queries * keys * (qk_size + v_size)
    exact = engines.choose(plan, query.dtype, "attention", min(queries, keys) * is_flash, operations)
    pair = (allow_int8 and is_flash and query.dtype.itemsize == 2 and int8.choose(plan, exact)) or Engines(exact, exact)
    qk, pv = pair

    def prepared(view: View, engine: Engine, *, is_key: bool = False) -> tuple[View, View | None]:
        """As the engine takes it, with the scales that this brings."""
        if engine.is_int8:
            return int8.quantized(plan, view, pair.rows_per_scale, smoothed=is_key)
        if not engine.scales(view.dtype):
            return _aligned(plan, view), None
        scaled, scales = scaling.in_fp16(plan, engine, view, [view.rank - 2, view.rank - 1])
        return _aligned(plan, scaled), scales

    (query, q_scales), (key, k_scales) = prepared(query, qk), prepared(key, qk, is_key=True)
    value, v_scales = (int8.packed_values(plan, value, out.shape[-1]), None) if pv.is_int8 else prepared(value, pv)
    problem = Attention(
        query=for_queries(query),
        key=for_keys(key),
        value=for_keys(value),
        mask=mask and by_group(mask),
        causal=is_causal,
        scale=scale or 1 / math.sqrt(qk_size),
        qk_scales=(for_queries(q_scales), for_keys(k_scales)) if q_scales and k_scales else None,
    )
    if is_single:
        single_query(plan, problem.query, problem.key, problem.value, problem.scale, out)
    elif is_flash:
        descale = None
        if v_scales:
            descale = scaling.descaled(None, plan.reshape(for_keys(v_scales), (*batch, 1, 1)).permute(order))
        flash(plan, pair, problem, out.permute(order), batch[1] if len(batch) == 2 else 1, descale)
    else:
        unfused(plan, pv, problem, by_group(out))
    if out.shape[-1] == v_size:
        return out
    return plan.elementwise(plan.empty((*batch, queries, v_size), out.dtype, order), out.narrow(-1, 0, v_size))


_int8_attention = planned(functools.partial(attention, allow_int8=True))


def int8_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`scaled_dot_product_attention`, multiplied in int8 where the device is faster so.

    It is exact on other devices, in fp32, for heads larger than 160, and where a gradient is needed.
    """
    differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    if is_ours(query) and not differentiated:
        with contextlib.suppress(Unsupported):
            return _int8_attention(query, key, value, *args, **kwargs)
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)
