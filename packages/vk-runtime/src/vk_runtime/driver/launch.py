"""A launch as data: what to run, and on which memory."""

import struct
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .memory import Block
from .programs import Shader

if TYPE_CHECKING:
    from .capture import Capture


@dataclass(frozen=True)
class Code:
    """A kernel's source and its constant arguments.

    Push constants hold, in order: each slot's address, that of `overflow` if there is any, the number of the
    dispatch's first workgroup, and `constants`.
    """

    shader: Shader
    constants: bytes
    overflow: bytes


class Step:
    """All of a launch but its memory. A step is made once and launched many times.

    Its slots are the buffers and scalars that it takes; it writes the last `writes` of them.
    """

    kind: str
    label: str
    slots: int
    writes = 1
    groups = 0
    cost = 0.0
    """Its work, in fp32 operations or their equivalent in time."""
    producer = False
    """Whether it has an epilogue, into which an elementwise consumer of its result can be fused."""
    pointwise = False

    ready = False
    pipeline: Any = None
    compilation: Future[Any] | None = None
    shader: Shader
    packer: struct.Struct
    constants: bytes
    overflow: Block | None = None

    def code(self) -> Code:
        raise NotImplementedError

    def fuse(self, consumer: "Step", slots: tuple[int, ...]) -> "tuple[Step, Sequence[int]] | None":
        """The fused step, if there is one. `slots` are those of the consumer that name this step's result.

        The fused step takes this step's inputs, and then the consumer's slots that are returned with it.
        """
        return None


class Copy(Step):
    """Bytes from one block to another, by the transfer hardware."""

    kind = label = "transfer"
    slots = 2
    ready = True

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.cost = 400.0 * nbytes  # the bus is some twenty times slower than VRAM


class Arrival(Step):
    """Marks where a block that comes by the upload timeline is first needed."""

    kind = label = "transfer"
    slots = 1
    ready = True

    def __init__(self, ticket: int) -> None:
        self.ticket = ticket


class Launch:
    __slots__ = ("blocks", "capture", "fusible", "next_group", "number", "offsets", "step")

    def __init__(
        self, step: Step, blocks: list[Block], offsets: list[int], number: int, fusible: bool, capture: "Capture | None"
    ) -> None:
        self.step, self.blocks, self.offsets, self.number, self.fusible = step, blocks, offsets, number, fusible
        self.capture = capture
        self.next_group = 0
        """The first workgroup that is not yet dispatched."""
