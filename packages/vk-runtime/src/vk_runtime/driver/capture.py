"""Graph capture: collects launches after fusion. Blocks are named by serial number, so a capture keeps no memory."""

from collections.abc import Container
from typing import Any, NamedTuple

from .launch import Launch, Step
from .memory import Block


class Upload(NamedTuple):
    serial: int
    offset: int
    contents: Any


class Capture:
    def __init__(self, sources: Container[int]) -> None:
        """`sources` are the addresses of the host buffers (weights) whose uploads may be replayed."""
        self.start = Block(0).serial
        """Blocks with a higher serial number were created during the capture."""
        self.launches: list[tuple[Step, list[int], list[int], list[Upload]]] = []
        """Each launch's step, block serials and offsets, and the uploads that must precede it."""
        self.sizes: dict[int, int] = {}
        """The size in bytes of each block created during the capture, by serial number."""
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
        """Returns whether the upload can be replayed: it reads one of `sources` and initialises a new block."""
        self._uploads[block.serial] = Upload(block.serial, offset, contents)
        return source in self._sources and block.serial > self.start and block.span is None and not block.last_use
