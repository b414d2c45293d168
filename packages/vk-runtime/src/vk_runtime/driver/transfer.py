"""Bytes between the host and a block: through a ring of staging pages, or directly where memory is shared."""

from collections.abc import Iterator

from . import uploads
from .commands import Commands
from .errors import OutOfDeviceMemory, OutOfHostMemory
from .launch import Copy
from .memory import ALIGNMENT, Block, Pool
from .queue import Queue

_PAGE_BYTES = 32 << 20
_PAGES = 2


class Transfers:
    """Both directions yield (position, window) for consecutive parts. A window is valid until the next is asked for."""

    def __init__(self, queue: Queue, commands: Commands, vram: Pool, host: Pool) -> None:
        self._queue, self._commands, self._vram, self._host = queue, commands, vram, host
        self._pages: list[Block] = []
        self._used = _PAGE_BYTES
        self._uploads = uploads.Uploads(queue, commands, vram, self._new_page)
        self.uploaded = self.downloaded = 0

    def upload(self, block: Block, offset: int, nbytes: int) -> Iterator[tuple[int, memoryview]]:
        """The caller fills each window."""
        self.uploaded += nbytes
        if self._vram.heap.mapped and not self._queue.is_queued(block):
            span = block.span or self._queue.bind(block)
            if nbytes >= _PAGE_BYTES:
                self._commands.wait(max(span.read, span.written))
            if max(span.read, span.written) <= self._commands.finished:
                yield 0, span.window(offset, nbytes)
                return
        if nbytes >= uploads.SMALLEST and block.span is None and not block.last_use:
            yield from self._uploads.upload(block, offset, nbytes)
            return
        for position, page, start, window in self._stage(nbytes):
            yield position, window
            self._queue.push(Copy(len(window)), [page, block], [start, offset + position])

    def download(self, block: Block, offset: int, nbytes: int) -> Iterator[tuple[int, memoryview]]:
        """The caller reads each window."""
        self.downloaded += nbytes
        self._queue.capture = None
        if self._vram.heap.mapped:
            self._queue.flush()
            span = block.span or self._queue.bind(block)
            self._commands.wait(span.written)
            yield 0, span.window(offset, nbytes)
            return
        for position, page, start, window in self._stage(nbytes):
            self._queue.push(Copy(len(window)), [block, page], [offset + position, start])
            self._queue.flush()
            self._commands.wait(self._commands.epoch)
            yield position, window

    def release(self) -> None:
        """Frees the pages that only a stream of large uploads needs. The others take long to allocate again."""
        self._uploads.release()

    def _stage(self, nbytes: int) -> Iterator[tuple[int, Block, int, memoryview]]:
        position = 0
        while position < nbytes:
            if self._used == _PAGE_BYTES:
                self._turn_page()
            page, start = self._pages[-1], self._used
            size = min(nbytes - position, _PAGE_BYTES - start)
            self._used = (start + size + ALIGNMENT - 1) & -ALIGNMENT
            assert page.span is not None
            yield position, page, start, page.span.window(start, size)
            position += size

    def _turn_page(self) -> None:
        self._queue.flush()
        page = self._pages.pop(0) if len(self._pages) == _PAGES else self._new_page()
        assert page.span is not None
        self._commands.wait(page.span.read)
        self._pages.append(page)
        self._used = 0

    def _new_page(self) -> Block:
        page = Block(_PAGE_BYTES, alive=True)
        try:
            page.span = self._host.allocate(_PAGE_BYTES)
        except OutOfDeviceMemory as error:
            raise OutOfHostMemory(f"No host memory is left to stage a transfer. {error}") from None
        return page
