"""Functions of ours in the place of PyTorch's built-in ones."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from . import private


class StandIn:
    """Subclasses define the call. It equals the stock function, which is what torch function modes receive."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stock)
        self._stock = stock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def replace(cls, owner: Any, *names: str) -> None:
        for name in names:
            stand_in: Any = cls(getattr(owner, name))
            if isinstance(owner, type):
                stand_in.__class__ = _as_method(cls)  # type: ignore[arg-type]
            else:
                private.make_scriptable(stand_in, f"aten::{stand_in.__name__}")
            setattr(owner, name, stand_in)

    def __eq__(self, other: object) -> bool:
        return other is self or self._stock == other

    def __hash__(self) -> int:
        return hash(self._stock)

    def __reduce__(self) -> str:
        return self._stock.__name__


@functools.cache
def _as_method(kind: type) -> type:
    def bind(self: Any, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    return type(kind.__name__, (kind,), {"__get__": bind})
