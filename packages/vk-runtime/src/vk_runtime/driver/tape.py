"""Launches as they were recorded, with serial numbers in place of their blocks, so that no tensor's memory is kept."""

from collections.abc import Container
from typing import Any, NamedTuple

from .launch import Launch, Step
from .memory import Block


class Upload(NamedTuple):
    serial: int
    offset: int
    contents: Any


class Tape:
    def __init__(self, sources: Container[int]) -> None:
        """`sources` name the host memory from which an upload may be repeated."""
        self.start = Block(0).serial
        """Blocks with a higher number were made while it ran."""
        self.launches: list[tuple[Step, list[int], list[int], list[Upload]]] = []
        """Each with the uploads that it is the first to need."""
        self.sizes: dict[int, int] = {}
        """Of the blocks that were made meanwhile."""
        self.constants: dict[int, Block] = {}
        """Blocks that belong to a plan, and not to a tensor."""
        self._sources = sources
        self._uploads: dict[int, Upload] = {}

    def add(self, launch: Launch) -> None:
        for block in launch.blocks:
            if block.alive and block.form is None:
                self.constants[block.serial] = block
            elif block.serial > self.start:
                self.sizes[block.serial] = block.nbytes
        serials = [block.serial for block in launch.blocks]
        uploads = [self._uploads.pop(serial) for serial in serials if serial in self._uploads]
        self.launches.append((launch.step, serials, launch.offsets, uploads))

    def add_upload(self, block: Block, offset: int, contents: Any, source: int) -> bool:
        """Tells whether it can be repeated: it must be the first thing to touch a new block."""
        self._uploads[block.serial] = Upload(block.serial, offset, contents)
        return source in self._sources and block.serial > self.start and block.span is None and not block.last_use
