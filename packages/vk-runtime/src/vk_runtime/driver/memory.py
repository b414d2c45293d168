"""The allocator: spans carved from large chunks, cached by size, and blocks that receive one only when needed."""

import bisect
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from .errors import OutOfDeviceMemory
from .heap import Chunk, Heap

ALIGNMENT = 256
_SMALL = 1 << 20  # smaller spans have chunks of their own, so that they cannot pin a large one
_SMALL_CHUNK, _LARGE_CHUNK = 4 << 20, 256 << 20
_serials = itertools.count()


class Span:
    """A range of a chunk. `read` and `written` are the epochs in which the GPU last did so."""

    __slots__ = ("address", "chunk", "read", "returns", "size", "written")

    def __init__(self, chunk: Chunk, address: int, size: int, epoch: int, returns: "list[Span]") -> None:
        self.chunk, self.address, self.size, self.returns = chunk, address, size, returns
        self.read = self.written = epoch

    @property
    def offset(self) -> int:
        return self.address - self.chunk.address

    def window(self, start: int, nbytes: int) -> memoryview:
        """Some of its bytes, where the host can reach them."""
        assert self.chunk.mapped is not None
        return self.chunk.mapped[self.offset + start :][:nbytes]


class Block:
    """The bytes behind a tensor.

    It has no memory until a launch that touches it is recorded, so an intermediate that fusion removes costs none.
    Queued launches hold references to it, and its memory returns with the last reference.
    """

    __slots__ = ("alive", "contents", "form", "last_use", "nbytes", "serial", "span")

    def __init__(self, nbytes: int, form: Any = None, alive: bool = False, contents: bytes | None = None) -> None:
        self.span: Span | None = None
        self.serial = next(_serials)
        self.nbytes = nbytes
        self.form = form
        """How its owner lays it out; or the exception that kept its contents from being computed."""
        self.alive = alive
        """Whether launches that are not yet queued may read it."""
        self.contents = contents
        """Constant bytes, written when it receives memory."""
        self.last_use = 0
        """The number of the last queued launch that touches it."""

    def __del__(self) -> None:  # on any thread, at any moment
        if (span := self.span) is not None:
            span.returns.append(span)


NOWHERE = Block(0, alive=True)
"""Stands at address zero, so that an offset into it is a plain 64-bit value."""
NOWHERE.span = Span(Chunk(None, None, 0, 0, None), 0, 0, -1, [])


class Pool:
    """Best-fit allocation from one heap. A span may be reused at once, as the queue orders the accesses to it."""

    def __init__(self, heap: Heap, wait: Callable[[int], None], large_chunk: int = _LARGE_CHUNK) -> None:
        self.heap, self._large_chunk = heap, large_chunk
        self.peak = 0
        self._wait = wait
        self._lent = 0
        self._returns: list[Span] = []
        self._cached: defaultdict[int, deque[Span]] = defaultdict(deque)
        self._chunks: dict[int, tuple[Chunk, bool]] = {}  # by address, with whether it serves small spans
        self._holes: list[tuple[bool, int, int, int]] = []  # sorted (small, size, chunk address, start)
        self._starts: dict[tuple[int, int], int] = {}  # (chunk address, a hole's start) to its end
        self._ends: dict[tuple[int, int], int] = {}  # and the reverse
        self._dirty = 0  # the last epoch in which the GPU touched what is now a hole

    @property
    def allocated(self) -> int:
        return self._lent - sum(span.size for span in list(self._returns))

    def allocate(self, nbytes: int) -> Span:
        size = (nbytes + ALIGNMENT - 1) & -ALIGNMENT or ALIGNMENT
        self._collect()
        cached = self._cached.get(size)
        span = cached.popleft() if cached else self._carve(size) or self._make_room(size)
        self._lent += size
        if self._lent > self.peak:
            self.peak = self._lent
        return span

    def trim(self) -> None:
        """Gives every unused chunk back to the driver."""
        self._coalesce()
        unused = [chunk for at, (chunk, _) in self._chunks.items() if self._starts.get((at, at)) == at + chunk.size]
        if unused:
            self._wait(self._dirty)
        for chunk in unused:
            self._remove_hole(chunk.address, chunk.address)
            del self._chunks[chunk.address]
            self.heap.free(chunk)

    def close(self) -> None:
        while self._chunks:
            self.heap.free(self._chunks.popitem()[1][0])

    def _collect(self) -> None:
        while self._returns:
            span = self._returns.pop()
            self._lent -= span.size
            self._cached[span.size].append(span)

    def _carve(self, size: int) -> Span | None:
        small = size < _SMALL
        position = bisect.bisect_left(self._holes, (small, size, 0, 0))
        if position == len(self._holes) or self._holes[position][0] != small:
            return None
        return self._split(*self._holes[position][2:], size)

    def _split(self, home: int, start: int, size: int) -> Span:
        end = self._remove_hole(home, start)
        if start + size < end:
            self._add_hole(home, start + size, end)
        return Span(self._chunks[home][0], start, size, self._dirty, self._returns)

    def _make_room(self, size: int) -> Span:
        self._coalesce()
        if span := self._carve(size):
            return span
        usual = min(_SMALL_CHUNK if size < _SMALL else self._large_chunk, self.heap.total // 16 & -ALIGNMENT)
        try:
            # Whole spans of this size, so that a run of equal tensors leaves no tail in each chunk.
            return self._grow(size, max(1, usual // size) * size if size >= _SMALL else max(usual, size))
        except OutOfDeviceMemory:
            self.trim()
        if spare := [hole for hole in self._holes if hole[1] >= size]:
            return self._split(*spare[0][2:], size)
        return self._grow(size, size)

    def _grow(self, size: int, chunk_size: int) -> Span:
        if chunk_size > (room := self.heap.room(fresh=True)):
            raise OutOfDeviceMemory(f"The GPU is out of memory: {size} bytes are needed and {room} are free.")
        chunk = self.heap.allocate(chunk_size)
        self._chunks[chunk.address] = chunk, size < _SMALL
        self._add_hole(chunk.address, chunk.address, chunk.address + chunk_size)
        return self._split(chunk.address, chunk.address, size)

    def _coalesce(self) -> None:
        self._collect()
        while self._cached:
            for span in self._cached.popitem()[1]:
                home, start, end = span.chunk.address, span.address, span.address + span.size
                self._dirty = max(self._dirty, span.read, span.written)
                if (home, start) in self._ends:
                    self._remove_hole(home, start := self._ends[home, start])
                if (home, end) in self._starts:
                    end = self._remove_hole(home, end)
                self._add_hole(home, start, end)

    def _add_hole(self, home: int, start: int, end: int) -> None:
        bisect.insort(self._holes, (self._chunks[home][1], end - start, home, start))
        self._starts[home, start], self._ends[home, end] = end, start

    def _remove_hole(self, home: int, start: int) -> int:
        end = self._starts.pop((home, start))
        del self._ends[home, end]
        del self._holes[bisect.bisect_left(self._holes, (self._chunks[home][1], end - start, home, start))]
        return end
