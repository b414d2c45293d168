"""Makes requests for pinned memory harmless.

Uploads go through our own staging memory, so pinning would gain nothing. PyTorch would ask this device for a
pinning allocator, which Python cannot supply.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import private

_FILLED = ("empty", "zeros", "ones", "full", "rand", "randn")
_FACTORIES = (*_FILLED, *(f"{name}_like" for name in _FILLED), "empty_strided", "tensor", "arange")


class _Unpinned:
    """A factory that ignores `pin_memory`. It equals the stock one, which is what torch function modes receive."""

    def __init__(self, stock: Callable[..., Tensor]) -> None:
        self._stock = stock
        functools.update_wrapper(self, stock)

    def __call__(self, *args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        return self._stock(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._stock

    def __hash__(self) -> int:
        return hash(self._stock)

    def __reduce__(self) -> str:
        return self._stock.__name__


def _pin_memory(self: Tensor, device: Any = None) -> Tensor:
    return self


def install() -> None:
    Tensor.pin_memory = _pin_memory  # type: ignore[method-assign, assignment]
    for name in _FACTORIES:
        setattr(torch, name, factory := _Unpinned(getattr(torch, name)))
        private.make_scriptable(factory, f"aten::{name}")
