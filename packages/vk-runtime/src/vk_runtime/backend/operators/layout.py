"""Operators that only move elements. Each is one or more strided copies, which fuse with what feeds them."""

import functools
import itertools
from collections.abc import Sequence

import torch

from ...kernels.core.plan import Plan
from ...kernels.core.storage import storage
from ...kernels.core.view import View, channels_last_order
from ..registry import aten, plans
from .rehearsal import rehearse, require


def image_like(plan: Plan, source: View, shape: Sequence[int]) -> View:
    """The result of an image operator: stored as its source is, with the strides that PyTorch would give it."""
    return plan.empty_like(
        source, shape, order=channels_last_order(source.rank) if source.appears_channels_last else None
    )


@plans(aten.cat.default)
def cat(plan: Plan, tensors: list[View], dim: int = 0) -> View:
    require(all(isinstance(view, View) for view in tensors))
    dtype = functools.reduce(torch.promote_types, dict.fromkeys(view.dtype for view in tensors))
    parts = [view for view in tensors if view.shape != (0,)] or tensors
    first, dim = parts[0], parts[0].dim(dim)
    rest = {(view.rank, view.shape[:dim], view.shape[dim + 1 :]) for view in parts}
    require(len(rest) == 1 and first.rank)
    shape = (*first.shape[:dim], sum(view.shape[dim] for view in parts), *first.shape[dim + 1 :])
    order = channels_last_order(first.rank) if all(view.appears_channels_last for view in parts) else None
    out = plan.empty_like(max(parts, key=lambda view: view.count), shape, dtype, order)
    start = 0
    for view in parts:
        plan.elementwise(out.narrow(dim, start, view.shape[dim]), view)
        start += view.shape[dim]
    return out


@plans(aten.constant_pad_nd.default)
def constant_pad(plan: Plan, source: View, pad: list[int], value: float = 0) -> View:
    """Negative padding crops."""
    require(len(pad) % 2 == 0 and len(pad) <= 2 * source.rank)
    rehearse(torch.Tensor.fill_, source, value)
    margins = dict(zip(reversed(range(source.rank)), zip(pad[::2], pad[1::2], strict=True), strict=False))
    shape = [size + sum(margins.get(dim, ())) for dim, size in enumerate(source.shape)]
    require(min(shape, default=0) >= 0)
    inner = out = image_like(plan, source, shape)
    for dim, (before, after) in margins.items():
        length = source.shape[dim] + min(before, 0) + min(after, 0)
        require(length >= 0)
        for start, size in ((0, before), (shape[dim] - after, after)):
            if size > 0:
                plan.elementwise(inner.narrow(dim, start, size), plan.scalar(value, storage(source.dtype).arithmetic))
        inner, source = inner.narrow(dim, max(before, 0), length), source.narrow(dim, max(-before, 0), length)
    plan.elementwise(inner, source)
    return out


def tile(plan: Plan, out: View, source: View, interleave: bool) -> View:
    """Fills `out` with whole repeats: of each element if `interleave`, else of the source."""
    if out.count:
        target = out
        for dim in reversed(range(out.rank)):
            sizes = out.shape[dim] // source.shape[dim], source.shape[dim]
            target = target.split(dim, *(reversed(sizes) if interleave else sizes))
            source = source.unsqueeze(dim + interleave)
        plan.elementwise(target, source)
    return out


@plans(aten.repeat.default)
def repeat(plan: Plan, source: View, repeats: list[int]) -> View:
    require(len(repeats) >= source.rank and min(repeats, default=0) >= 0)
    if len(repeats) > source.rank:
        source = source.expand((1,) * (len(repeats) - source.rank) + source.shape)
    shape = [size * times for size, times in zip(source.shape, repeats, strict=True)]
    return tile(plan, plan.empty_like(source, shape), source, interleave=False)


@plans(aten.repeat_interleave.self_int)
def repeat_interleave(
    plan: Plan, source: View, repeats: int, dim: int | None = None, *, output_size: int | None = None
) -> View:
    source = plan.reshape(source, [source.count]) if dim is None else source
    dim = source.dim(dim or 0)
    require(source.rank and repeats >= 0 and output_size in (None, source.shape[dim] * repeats))
    shape = [size * repeats if other == dim else size for other, size in enumerate(source.shape)]
    return tile(plan, plan.empty_like(source, shape), source, interleave=True)


@plans(aten.roll.default)
def roll(plan: Plan, source: View, shifts: list[int], dims: Sequence[int] = ()) -> View:
    rehearse(torch.roll, source, shifts, dims)
    target = out = image_like(plan, source, source.shape) if dims else plan.empty(source.shape, source.dtype)
    if not dims:
        source, target, dims = plan.reshape(source, [source.count]), out.strided([out.count], [1]), [0]
    parts = [(target, source)] if out.count else []
    for dim in {source.dim(dim) for dim in dims if parts}:
        size = source.shape[dim]
        shift = sum(shift for shift, other in zip(shifts, dims, strict=True) if source.dim(other) == dim) % size
        pieces = ((shift, 0, size - shift), (0, size - shift, shift))
        parts = [
            (to.narrow(dim, start, length), part.narrow(dim, origin, length))
            for (to, part), (start, origin, length) in itertools.product(parts, pieces)
        ]
    for to, part in parts:
        plan.elementwise(to, part)
    return out


def _blocks(plan: Plan, source: View, factor: int, to_space: bool) -> View:
    """Trades channels for square blocks of pixels, or back."""
    require(source.rank >= 3 and factor > 0)
    *batch, channels, height, width = source.shape
    if to_space:
        shape = [*batch, channels // factor**2, height * factor, width * factor]
    else:
        shape = [*batch, channels * factor**2, height // factor, width // factor]
    require(channels % factor**2 == 0 if to_space else height % factor == width % factor == 0)
    out = image_like(plan, source, shape)
    deep, wide = (source, out) if to_space else (out, source)
    wide = wide.split(-1, deep.shape[-1], factor).split(-3, deep.shape[-2], factor).move(-3, -4).move(-1, -3)
    deep = deep.split(-3, deep.shape[-3] // factor**2, factor, factor)
    plan.elementwise(*((wide, deep) if to_space else (deep, wide)))
    return out


plans(aten.pixel_shuffle.default)(functools.partial(_blocks, to_space=True))
plans(aten.pixel_unshuffle.default)(functools.partial(_blocks, to_space=False))
