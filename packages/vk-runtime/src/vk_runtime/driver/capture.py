"""Graph capture: one thread's launches after fusion. Blocks are named by serial number, so that it keeps no memory."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from .launch import Launch, Step
from .memory import Block


class Upload(NamedTuple):
    serial: int
    offset: int
    source: Any


class Captured(NamedTuple):
    step: Step
    serials: list[int]
    offsets: list[int]
    uploads: list[Upload]
    """Those that must precede it."""


class Capture:
    def __init__(self, queue: object, describe_source: Callable[[Any], Any]) -> None:
        self.queue, self._describe_source = queue, describe_source
        self.start = Block(0).serial
        """Blocks with a higher serial number were created during the capture."""
        self.launches: list[Captured] = []
        self.sizes: dict[int, int] = {}
        """The size in bytes of each block created during the capture, by serial number."""
        self.constants: dict[int, Block] = {}
        """Blocks that belong to a plan or to the device, and not to a tensor."""
        self.obstacle: str | None = None
        """The first thing that happened which cannot be replayed."""
        self._uploads: dict[int, Upload] = {}

    def add(self, launch: Launch) -> None:
        for block in launch.blocks:
            if block.form is None and (block.contents is not None or block.serial <= self.start):
                self.constants[block.serial] = block
            elif block.serial > self.start:
                self.sizes[block.serial] = block.nbytes
        serials = [block.serial for block in launch.blocks]
        uploads = [self._uploads.pop(serial) for serial in serials if serial in self._uploads]
        self.launches.append(Captured(launch.step, serials, launch.offsets, uploads))

    def add_upload(self, block: Block, offset: int, contents: Any) -> None:
        if block.serial <= self.start or block.span or block.last_use:
            refuse("it uploads into a tensor that is already in use")
        elif self.obstacle is None:
            self.sizes[block.serial] = block.nbytes
            self._uploads[block.serial] = Upload(block.serial, offset, self._describe_source(contents))


class _Active(threading.local):
    capture: Capture | None = None


active = _Active()


def refuse(obstacle: str) -> None:
    """Tells this thread's capture, if there is one, that something happened which cannot be replayed."""
    if (capture := active.capture) and capture.obstacle is None:
        capture.obstacle = obstacle
