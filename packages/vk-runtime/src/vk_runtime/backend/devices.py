"""The devices vk:0, vk:1, ..., each opened at first use."""

import atexit
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..driver import selection
from ..driver.adapter import Adapter
from ..driver.device import Device
from ..driver.queue import Queue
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
_opening = threading.RLock()
_change_listeners: list[Callable[[], None]] = []
adapters = functools.cache(selection.chosen)


ALIASES: set[str] = set()
"""Other types of device that mean this one."""


def unaliased(device: Any) -> Any:
    """Anything but a device under an alias is returned as it is."""
    if type(device) is str:
        kind, colon, index = device.partition(":")
        return NAME + colon + index if kind in ALIASES else device
    if type(device) is torch.device and device.type in ALIASES:
        return torch.device(NAME, device.index)
    return device


def index_of(device: DeviceLike) -> int:
    if not isinstance(device, int):
        device = torch.device(NAME if device is None else unaliased(device))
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


def close_all() -> None:
    with _opening:
        while _opened:
            _opened.popitem()[1].device.close()
    changed()


@contextmanager
def interruptible(poll: Callable[[], object]) -> Iterator[None]:
    """Calls `poll` about every 0.1 s of the GPU's work, in whichever thread feeds it, in mid-kernel too.

    What it raises comes out of the current operator. No tensor is harmed: the next wait for the device finishes the
    queued work that live tensors depend on, and drops the rest. So free the interrupted job's tensors before that.
    """
    before, Queue.poll = Queue.poll, poll
    try:
        yield
    finally:
        Queue.poll = before


@atexit.register
def _shut_down() -> None:
    """A daemon thread may be in mid-operator. It is made to exit, or to wait for good on locks that stay taken."""
    Queue.poll = sys.exit
    _opening.acquire()
    for each in opened():
        each.device.lock.acquire()
    Queue.poll = None
    close_all()
