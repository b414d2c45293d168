"""Bytes between the host and a block: through staging pages, or directly where memory is shared."""

from collections.abc import Iterator

from . import capture, uploads
from .commands import Commands
from .errors import OutOfDeviceMemory, OutOfHostMemory
from .launch import Copy
from .memory import ALIGNMENT, Block, Pool
from .queue import Queue

_PAGE_BYTES = 32 << 20
_PAGES = 2
READBACK_BYTES = 16 << 20
_LARGEST_UNCACHED_READ = 4096  # up to here it is over before a copy could start


class Transfers:
    """Both directions yield (position, window) for consecutive parts. A window is valid until the next is asked for."""

    def __init__(self, queue: Queue, commands: Commands, vram: Pool, host: Pool, readback: Pool) -> None:
        self._queue, self._commands, self._vram, self._host = queue, commands, vram, host
        self._readback = readback
        self._readback_page: Block | None = None
        self._pages: list[Block] = []
        self._used = _PAGE_BYTES
        self._uploads = uploads.Uploads(queue, commands, vram, lambda: _new_page(host, _PAGE_BYTES))
        self.uploaded = self.downloaded = 0

    def upload(self, block: Block, offset: int, nbytes: int) -> Iterator[tuple[int, memoryview]]:
        """The caller fills each window."""
        self.uploaded += nbytes
        if self._vram.heap.mapped and not self._queue.is_queued(block):
            span = block.span or self._queue.bind(block)
            mapped = span.chunk.mapped is not None
            if mapped and nbytes >= _PAGE_BYTES:
                self._commands.wait(max(span.read, span.written))
            if mapped and max(span.read, span.written) <= self._commands.finished:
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
        capture.refuse("it reads a result on the CPU")
        if self._vram.heap.mapped:
            self._queue.flush()
            span = block.span or self._queue.bind(block)
            if span.chunk.cached or (span.chunk.mapped is not None and nbytes <= _LARGEST_UNCACHED_READ):
                self._commands.wait(span.written)
                yield 0, span.window(offset, nbytes)
                return
        page = self._readback_page = self._readback_page or _new_page(self._readback, READBACK_BYTES)
        assert page.span is not None
        for position in range(0, nbytes, READBACK_BYTES):
            size = min(nbytes - position, READBACK_BYTES)
            self._queue.push(Copy(size), [block, page], [offset + position, 0])
            self._queue.flush()
            self._commands.wait(self._commands.epoch)
            self._readback.heap.invalidate(page.span.chunk, page.span.offset, size)
            yield position, page.span.window(0, size)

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
        page = self._pages.pop(0) if len(self._pages) == _PAGES else _new_page(self._host, _PAGE_BYTES)
        assert page.span is not None
        self._commands.wait(page.span.read)
        self._pages.append(page)
        self._used = 0


def _new_page(pool: Pool, nbytes: int) -> Block:
    page = Block(nbytes, alive=True)
    try:
        page.span = pool.allocate(nbytes)
    except OutOfDeviceMemory as error:
        raise OutOfHostMemory(f"No host memory is left to stage a transfer. {error}") from None
    return page
