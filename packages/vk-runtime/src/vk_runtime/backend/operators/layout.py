"""Operators that only move elements. Each is one or more strided copies, which fuse with what feeds them."""

import functools

import torch

from ...kernels.core.plan import Plan
from ...kernels.core.view import Unsupported, View, channels_last_order
from ..registry import aten, plans, with_out


@plans(aten.cat.default)
def cat(plan: Plan, tensors: list[View], dim: int = 0) -> View:
    dtype = functools.reduce(torch.promote_types, dict.fromkeys(view.dtype for view in tensors))
    parts = [view for view in tensors if view.shape != (0,)] or tensors
    first, dim = parts[0], parts[0].dim(dim)
    rest = {(view.rank, view.shape[:dim], view.shape[dim + 1 :]) for view in parts}
    if len(rest) > 1 or not first.rank:
        raise Unsupported("invalid arguments")
    shape = (*first.shape[:dim], sum(view.shape[dim] for view in parts), *first.shape[dim + 1 :])
    order = channels_last_order(first.rank) if all(view.appears_channels_last for view in parts) else None
    out = plan.empty_like(max(parts, key=lambda view: view.count), shape, dtype, order)
    start = 0
    for view in parts:
        plan.map(out.narrow(dim, start, view.shape[dim]), view)
        start += view.shape[dim]
    return out


with_out(aten.cat.default, aten.cat.out)
