"""Runs an operator on tiny CPU stand-ins, so that PyTorch itself tells the result's dtype and layout, or objects."""

from collections.abc import Callable
from typing import Any

import torch

from ...kernels.core.plan import Number
from ...kernels.core.view import Unsupported, View, dense_strides


def miniature(value: Any) -> Any:
    """Ones, in the same dtype and order of dimensions, with no size above 2."""
    if isinstance(value, Number):
        return torch.ones_like(value.example) if isinstance(value.example, torch.Tensor) else type(value.example)(1)
    if isinstance(value, list):
        return [miniature(item) for item in value]
    if not isinstance(value, View):
        return value
    seen = value.apparent or value.strides
    shape = [min(size, 2) for size in value.shape]
    strides = [step * bool(stride) for step, stride in zip(dense_strides(shape, value.order), seen, strict=True)]
    count = 1 << sum(size > 1 for size in shape)
    return torch.ones(count, dtype=value.dtype, device="cpu").as_strided(shape, strides)


def rehearse(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Where PyTorch objects, the fallback will raise its error again, with the true sizes."""
    try:
        return function(*map(miniature, args), **{name: miniature(value) for name, value in kwargs.items()})
    except (RuntimeError, ValueError, IndexError, TypeError, OverflowError) as error:
        raise Unsupported("invalid arguments") from error


def require(condition: object) -> None:
    if not condition:
        raise Unsupported("invalid arguments")


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(map(len, shapes), default=0)
    columns = [
        set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    ]
    require(all(len(sizes) < 2 for sizes in columns))
    return tuple(max(sizes, default=1) for sizes in columns)


def writable(view: View) -> View:
    """PyTorch refuses to write to a tensor whose elements share memory."""
    require(isinstance(view, View))
    require(all(stride or size < 2 for size, stride in zip(view.shape, view.strides, strict=True)) or not view.count)
    return view
