"""Large uploads into new blocks. They run on a queue of their own, so the next layer's weights cross the bus while
this layer is computed."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .api import vk
from .commands import Commands
from .launch import Arrival
from .memory import Block, Pool
from .queue import Queue

SMALLEST = 4 << 20  # below this, a submission costs more than it hides
_FEWEST_SLOTS, _MOST_SLOTS = 2, 6
_MOST_AHEAD = 256 << 20  # of VRAM, held by uploads whose readers are not yet recorded


@dataclass(eq=False)
class _Slot:
    page: Block
    buffer: Any
    ticket: int = 0
    """The value of the upload timeline at which the page is free."""


class Uploads:
    def __init__(self, queue: Queue, commands: Commands, vram: Pool, new_page: Callable[[], Block]) -> None:
        self._queue, self._commands, self._vram, self._new_page = queue, commands, vram, new_page
        self._timeline = commands.upload_timeline
        self._slots: deque[_Slot] = deque()
        self._spare_buffers: list[Any] = []
        self._ahead = 0

    def upload(self, block: Block, offset: int, nbytes: int) -> Iterator[tuple[int, memoryview]]:
        """As Transfers.upload, for a block that nothing has touched yet."""
        commands, timeline, heap = self._commands, self._timeline, self._vram.heap
        free = heap.room() + heap.reserved - self._vram.allocated
        if self._ahead + nbytes > min(_MOST_AHEAD, heap.total // 32, free):
            self._flush()
        self._ahead += nbytes
        span = self._queue.bind(block)
        last_use = max(span.read, span.written)
        if last_use > commands.timeline.submitted:
            commands.submit()
        position = 0
        try:
            while position < nbytes:
                slot = self._free_slot()
                source, size = slot.page.span, min(nbytes - position, slot.page.nbytes)
                assert source is not None
                yield position, source.window(0, size)
                region = vk.ffi.new("VkBufferCopy *", [source.offset, span.offset + offset + position, size])
                timeline.begin(slot.buffer)
                vk.lib.vkCmdCopyBuffer(slot.buffer, source.chunk.buffer, span.chunk.buffer, 1, region)
                commands.send(timeline, slot.buffer, timeline.submitted + 1, commands.timeline, last_use)
                slot.ticket = timeline.submitted
                position += size
        finally:  # even if the caller stops early, the span must not be reused while copies into it are in flight
            if not commands.lost:
                self._queue.push(Arrival(timeline.submitted), [block], [0])

    def release(self) -> None:
        while len(self._slots) > _FEWEST_SLOTS:
            slot = self._slots.popleft()
            self._commands.guarded(self._timeline.wait, slot.ticket)
            self._spare_buffers.append(slot.buffer)

    def _flush(self) -> None:
        self._queue.flush()
        self._ahead = 0

    def _free_slot(self) -> _Slot:
        slots, guarded = self._slots, self._commands.guarded
        busy = not slots or slots[0].ticket > guarded(self._timeline.reached)
        if busy and len(slots) < _MOST_SLOTS:
            page = self._new_page()
            assert page.span is not None
            self._commands.wait(max(page.span.read, page.span.written))
            slots.appendleft(
                _Slot(page, self._spare_buffers.pop() if self._spare_buffers else self._timeline.new_buffer())
            )
        elif busy:
            self._flush()  # so that the GPU has work while the host waits
            guarded(self._timeline.wait, slots[0].ticket)
        slots.rotate(-1)
        return slots[-1]
