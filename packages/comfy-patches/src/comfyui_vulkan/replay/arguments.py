"""A network's arguments, taken apart: the tensors that a replay is launched on, and the rest, which selects it."""

import uuid
from typing import Any

import torch
from torch import Tensor

from comfyui_vulkan.replay.snapshot import Snapshot
from vk_runtime.backend.recording import signature

_DATA = frozenset({type(None), bool, int, float, str, uuid.UUID, torch.dtype})


class Opaque(Exception):
    """An argument, such as a node's patch, may have a state that we cannot see."""


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self._containers: list[Any] = []
        self._kwargs = kwargs
        self.key = self._split((args, kwargs)), signature(self.tensors), torch.is_autocast_enabled("vk")

    @property
    def residuals(self) -> list[list[Any]]:
        """A ControlNet's, which a UNet pops as it uses them."""
        control = self._kwargs.get("control")
        return [each for each in control.values() if type(each) is list] if type(control) is dict else []

    def snapshot(self) -> Snapshot:
        """Of what a call must leave alone. ComfyUI copies `transformer_options` for each call to scribble in."""
        excused = set(map(id, [self._kwargs.get("transformer_options"), *self.residuals]))
        return Snapshot([each for each in self._containers if id(each) not in excused])

    def _split(self, value: Any) -> Any:
        kind = type(value)
        if kind in _DATA:
            return kind, value
        if kind is Tensor and value.device.type == "vk":
            self.tensors.append(value)
            return kind
        if kind not in (list, tuple, dict):
            raise Opaque
        self._containers.append(value)
        if kind is dict:
            return [(name, self._split(item)) for name, item in value.items()]
        return kind, [self._split(item) for item in value]
