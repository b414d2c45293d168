"""A network's arguments, taken apart: the GPU tensors that a graph is launched on, and the rest, which selects it."""

import enum
import functools
import sys
import uuid
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from comfyui_vulkan.replay.trust import Trust
from vk_runtime import Graph

_DATA = frozenset({type(None), bool, int, float, str, bytes, range, uuid.UUID, torch.dtype, torch.device, torch.Size})
_LARGEST_COMPARED = 1024  # elements of a CPU tensor; a larger one, such as a control image, is known by identity
_MOST_OBJECTS, _DEEPEST = 4096, 32


class Opaque(Exception):
    """An argument may have a state that cannot be seen. The message is the reason for not replaying."""


@dataclass(frozen=True, eq=False)
class _Identity:
    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class StepCache:
    """Stands for EasyCache's or LazyCache's state, which travels in the options and changes at every step.

    Only the wrappers around a network use it, so it selects no graph. A network that did use it would get the real
    one's attributes, and would count as keeping a state.
    """

    def __init__(self, cache: object) -> None:
        vars(self).update(_cache=cache, _uses=[])

    def __getattr__(self, name: str) -> Any:
        self._uses.append(name)
        return getattr(self._cache, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._uses.append(name)
        setattr(self._cache, name, value)


class Arguments:
    """Patches, such as FreeU's and PAG's, are functions and objects. They are described by all that they hold."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], trust: Trust) -> None:
        self._args, self._trust = args, trust
        # A call may scribble in its own copy of the options, and a UNet pops a ControlNet's residuals as it uses them.
        self._kwargs, control = dict(kwargs), kwargs.get("control")
        self.residuals: list[list[Any]] = []
        if type(options := kwargs.get("transformer_options")) is dict:
            self._kwargs["transformer_options"] = dict(options)
        if type(control) is dict and all(type(each) is list for each in control.values()):
            self.residuals = list(control.values())
            self._kwargs["control"] = {name: list(each) for name, each in control.items()}
        described = _Description((args, self._kwargs), trust)
        self.tensors, self._structure = described.tensors, described.structure
        modes = torch.is_autocast_enabled("vk"), torch.get_autocast_dtype("vk"), torch.get_default_dtype()
        self.key = self._structure, Graph.signature(self.tensors), modes

    def are_unchanged(self) -> bool:
        """After the call. A patch that counts its calls, or keeps a result, has changed."""
        now = _Description((self._args, self._kwargs), self._trust)
        return now.structure == self._structure and list(map(id, now.tensors)) == list(map(id, self.tensors))


class _Description:
    """One walk through the arguments."""

    def __init__(self, root: Any, trust: Trust) -> None:
        self._trust = trust
        self._seen: dict[int, tuple[int, object]] = {}
        self.tensors: list[Tensor] = []
        self.structure = self._describe(root, 0)

    def _describe(self, value: Any, depth: int) -> Any:
        kind, seen = type(value), self._seen
        if kind in _DATA or isinstance(value, enum.Enum):
            return kind, value
        if kind is StepCache:
            return _Identity(value._cache), len(value._uses)
        if kind in (Tensor, torch.nn.Parameter):
            if value.device.type == "vk":
                self.tensors.append(value)
                return kind
            if value.is_cpu and value.numel() <= _LARGEST_COMPARED:
                return value.dtype, value.shape, *value.flatten().tolist()
            return _Identity(value)
        if id(value) in seen and kind is not tuple:
            return seen[id(value)][0]
        seen[id(value)] = len(seen), value
        if len(seen) > _MOST_OBJECTS or depth > _DEEPEST:
            raise Opaque("a patch holds too much to be compared")
        identity, parts = self._take_apart(value)
        return identity, *[self._describe(part, depth + 1) for part in parts]

    def _take_apart(self, value: Any) -> tuple[Any, list[Any]]:
        kind = type(value)
        if isinstance(value, list | tuple | set | frozenset):
            return kind, list(value)
        if isinstance(value, dict):
            return kind, [*value.keys(), *value.values()]
        # The watch sees changes to layers, which are all that a ModelPatcher can change about a call.
        if isinstance(value, torch.nn.Module | type | ModuleType) or hasattr(kind, "patch_model"):
            return _Identity(value), []
        if kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None):
            return _Identity(value), []
        if kind is MethodType:
            return kind, [value.__func__, value.__self__]
        if kind is functools.partial:
            return kind, [value.func, value.args, value.keywords]
        if kind is FunctionType:
            _refuse(self._trust.stranger_behind(value.__code__, value.__globals__))
            held = [_contents(cell) for cell in value.__closure__ or ()]
            return _Identity(value.__code__), [*held, value.__defaults__, value.__kwdefaults__, vars(value)]
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        _refuse(self._trust.stranger(file, kind.__module__))
        if kind.__new__ is not object.__new__ or hasattr(kind, "__slots__") or not hasattr(value, "__dict__"):
            raise Opaque(f"a patch holds a {kind.__name__}, which cannot be compared")
        return kind, [vars(value)]


def _refuse(stranger: str | None) -> None:
    if stranger:
        raise Opaque(f"{stranger} has patched it")


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None
