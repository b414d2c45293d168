"""Makes requests for pinned memory harmless.

Uploads go through our own staging memory, so pinning would gain nothing. PyTorch would ask this device for a
pinning allocator, which Python cannot supply.
"""

from typing import Any

import torch
from torch import Tensor

from .stand_in import StandIn

_FILLED = ("empty", "zeros", "ones", "full", "rand", "randn")
_FACTORIES = (*_FILLED, *(f"{name}_like" for name in _FILLED), "empty_strided", "tensor", "arange")


class _Unpinned(StandIn):
    def __call__(self, *args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        return self._stock(*args, **kwargs)


def _pin_memory(self: Tensor, device: Any = None) -> Tensor:
    return self


def install() -> None:
    Tensor.pin_memory = _pin_memory  # type: ignore[method-assign, assignment]
    _Unpinned.replace(torch, *_FACTORIES)
