"""The devices vk:0, vk:1, ..., each opened at first use."""

import atexit
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..driver import selection
from ..driver.adapter import Adapter
from ..driver.device import Device
from ..kernels.core.plan import Target
from ..kernels.core.view import Transposition
from .dlpack import Exporter

NAME = "vk"
DeviceLike = torch.device | str | int | None


@dataclass(frozen=True, eq=False)
class Form:
    """Where a block is and how it is stored. There is one object for each, so it is a cheap part of a plan's key."""

    gpu: "Gpu"
    transposition: Transposition | None
    mask: int
    """The bits of a tensor's offset that its plan depends on: its alignment or, when transposed, all."""


class Gpu(Target):
    def __init__(self, index: int, adapter: Adapter) -> None:
        super().__init__(Device(adapter))
        self.torch_device = torch.device(NAME, index)
        self.exporter = Exporter(index)
        self.plain = Form(self, None, 15)
        self._forms: dict[Transposition | None, Form] = {None: self.plain}

    def form(self, transposition: Transposition | None) -> Form:
        if transposition not in self._forms:
            self._forms[transposition] = Form(self, transposition, (1 << OFFSET_BITS) - 1)
        return self._forms[transposition]


OFFSET_BITS = 38
"""A tensor's data_ptr() is its block's number, followed by this many bits of byte offset."""

_opened: dict[int, Gpu] = {}
_opening = threading.Lock()
_change_listeners: list[Callable[[], None]] = []
adapters = functools.cache(selection.chosen)


def index_of(device: DeviceLike) -> int:
    if not isinstance(device, int):
        device = torch.device(NAME if device is None else device)
        if device.type != NAME:
            raise ValueError(f"Expected a {NAME} device, but got {device}.")
        device = device.index or 0
    if not 0 <= device < len(adapters()):
        raise RuntimeError(
            f"There is no {NAME}:{device}, as {len(adapters())} device(s) are in use. "
            "List more in PYTORCH_VULKAN_DEVICE, separated by commas."
        )
    return device


def gpu(device: DeviceLike = None) -> Gpu:
    index = index_of(device)
    if index not in _opened:
        with _opening:
            if index not in _opened:
                _opened[index] = Gpu(index, adapters()[index])
    return _opened[index]


def opened() -> list[Gpu]:
    return list(_opened.values())


def on_change(listener: Callable[[], None]) -> None:
    """Registers a cache to be emptied when a device closes, or its choice of kernels changes."""
    _change_listeners.append(listener)


def changed() -> None:
    for listener in _change_listeners:
        listener()


@atexit.register
def close_all() -> None:
    with _opening:
        while _opened:
            _opened.popitem()[1].device.close()
    changed()
