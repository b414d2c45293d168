"""Notices when Python objects have changed, at a cost of a few milliseconds for a whole network."""

import itertools
import operator
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, Self

import torch
from torch import Tensor

# From a layer: its parameters or patches, one of those, its scale or factors, and the tensors in them.
_DEPTH = 3
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_NOT_ENTERED = (torch.nn.Module, type, ModuleType, FunctionType, MethodType)

Container = Mapping[Any, Any] | list[Any] | tuple[Any, ...]


def _contents(container: Container) -> Iterable[Any]:
    """A live view."""
    return container if isinstance(container, list | tuple) else container.values()


def _inside(containers: Iterable[Container]) -> list[Container]:
    """The containers that these hold, and the attributes of the objects that they hold."""
    values = list(itertools.chain.from_iterable(map(_contents, filter(None, containers))))
    kinds = set(map(type, values)).difference(_PLAIN_TENSORS)
    nested = {kind for kind in kinds if issubclass(kind, (dict, list, tuple))}
    objects = {kind for kind in kinds - nested if kind.__dictoffset__ and not issubclass(kind, _NOT_ENTERED)}
    return [each for each in values if type(each) in nested] + [vars(each) for each in values if type(each) in objects]


class Snapshot:
    """Tells whether some containers still hold the same objects, and the tensors among those the same memory."""

    def __init__(self, containers: list[Container]) -> None:
        self._empty = [each for each in containers if not each]
        self._views = [_contents(each) for each in containers if each]
        self._objects = self._read()
        self._tensors = [each for each in self._objects if type(each) in _PLAIN_TENSORS and not each.is_sparse]
        self._addresses = self._locate()

    @classmethod
    def of_network(cls, network: torch.nn.Module) -> Self:
        """Covers the attributes of its layers and their classes, and a layer's hooks, patches and scales."""
        layers = list(network.modules())
        level: dict[int, Container] = {id(each): each for each in map(vars, layers)}
        found = dict(level)
        for _ in range(_DEPTH):
            level = {id(each): each for each in _inside(level.values()) if id(each) not in found}
            found |= level
        return cls([*found.values(), *map(vars, {base for kind in set(map(type, layers)) for base in kind.__mro__})])

    @property
    def on_host(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors if tensor.is_cpu]

    def includes_any(self, tensors: Iterable[Tensor]) -> bool:
        return not set(self._addresses).isdisjoint(tensor.data_ptr() for tensor in tensors if tensor.numel())

    def holds(self) -> bool:
        now = self._read()
        same = len(now) == len(self._objects) and all(map(operator.is_, now, self._objects))
        return same and not any(self._empty) and self._locate() == self._addresses

    def _read(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._views))

    def _locate(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors))
