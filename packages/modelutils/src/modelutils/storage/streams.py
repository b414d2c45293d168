"""Reading ahead of the computation and writing behind it, in threads that also check that values are finite.

Both are bounded by `largest`, the size of the job's largest tensor in fp32. The tensors being read or computed on are
within that together, or are those of two units within twice that, or of one unit alone. The results that wait for the
disk are within a quarter of it, or are one unit's.
"""

from collections import defaultdict, deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from modelutils.allocator import release_freed_memory
from modelutils.errors import ModelUtilsError
from modelutils.storage.source import Ref, Source, Tensors
from modelutils.storage.writer import Sink

_READERS = 2  # UEL clears each buffer while it holds the GIL, so more gain little, and malloc keeps memory for each
_MOST_PENDING = 16  # units or results, however small
_LEAST_LARGE = 32 << 20  # bytes of a unit, below which the heaps hold too little to be worth a look
_LEAST_NOT_FINITE = {  # as bits, without the sign
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7C,
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80_0000,
    torch.float64: 0x7FF0 << 48,
}
_RUN = 1 << 23  # bytes, which stay in the cache between two passes. Each pass must win the GIL back


class Request(NamedTuple):
    """What one unit reads."""

    refs: Sequence[Ref]
    finite: bool  # whether its values must be


def is_finite(tensor: Tensor) -> bool:
    """For a contiguous tensor on the CPU. Comparing bits runs at the speed of memory, on one core."""
    limit, size = _LEAST_NOT_FINITE.get(tensor.dtype), tensor.itemsize
    if limit is None or not tensor.numel():
        return True
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    sign = 1 << 8 * size - 1
    return all(
        run.view(f"i{size}").max() < limit and run.view(f"u{size}").max() < sign + limit
        for run in np.split(data, range(_RUN, len(data), _RUN))
    )


def read_ahead(requests: Sequence[Request], largest: int, pin: bool) -> Generator[Tensors, None, None]:
    """Yields the tensors of each request, and releases them on the next step."""
    waiting = deque((sum(ref.spec.nbytes for ref in set(request.refs)), request) for request in requests)
    pending: deque[tuple[int, Future[tuple[Tensors, ExitStack]]]] = deque()

    def has_room(size: int) -> bool:
        room = 2 * largest if len(pending) == 1 else largest
        return not pending or (len(pending) < _MOST_PENDING and size + sum(held for held, _ in pending) <= room)

    with ThreadPoolExecutor(_READERS, "modelutils-read") as readers:
        try:
            while waiting or pending:
                while waiting and has_room(waiting[0][0]):
                    size, request = waiting.popleft()
                    if size > max(largest // 2, _LEAST_LARGE):
                        release_freed_memory()
                    pending.append((size, readers.submit(_read, request, pin)))
                tensors, release = pending[0][1].result()
                with release:
                    pending.popleft()
                    yield tensors
        finally:
            for future in [future for _, future in pending if not future.cancel()]:
                if future.exception() is None:
                    future.result()[1].close()


def _read(request: Request, pin: bool) -> tuple[Tensors, ExitStack]:
    wanted: dict[Source, list[str]] = defaultdict(list)
    for source, key in dict.fromkeys(request.refs):
        wanted[source].append(key)
    tensors: Tensors = {}
    with ExitStack() as release:
        release.callback(tensors.clear)
        for source, keys in wanted.items():
            tensors.update((Ref(source, key), tensor) for key, tensor in source.read(keys, pin=pin).items())
            release.callback(source.release, keys)
        for ref in tensors if request.finite else ():
            if not is_finite(tensors[ref]):
                raise ModelUtilsError(
                    f"{ref} holds NaN or infinity; download the file again, or leave that layer alone with --exclude"
                )
        return tensors, release.pop_all()


class WriteBehind:
    """Writes in order, without a copy: what is submitted must not be changed afterwards."""

    def __init__(self, sink: Sink | None, largest: int) -> None:
        self._sink, self._room = sink, largest // 4
        self._thread = ThreadPoolExecutor(1, "modelutils-write")
        self._pending: deque[tuple[int, Future[None]]] = deque()

    def submit(self, tensors: dict[str, Tensor], finite: bool) -> None:
        size, pending = sum(tensor.nbytes for tensor in tensors.values()), self._pending
        while pending and (
            pending[0][1].done() or len(pending) == _MOST_PENDING or size + sum(n for n, _ in pending) > self._room
        ):
            pending.popleft()[1].result()
        if tensors:
            pending.append((size, self._thread.submit(self._write, tensors, finite)))

    def drain(self) -> None:
        while self._pending:
            self._pending.popleft()[1].result()

    def _write(self, tensors: dict[str, Tensor], finite: bool) -> None:
        try:
            if finite:
                _require_finite(tensors)
            if self._sink:
                self._sink.submit(tensors)
        finally:
            tensors.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.drain()
        finally:
            self._thread.shutdown()
            self._pending.clear()


def _require_finite(results: Mapping[str, Tensor]) -> None:
    """They were computed from finite values, so they have overflowed."""
    for name, tensor in results.items():
        if not is_finite(tensor):
            remedy = "fp16; choose --dtype bf16 or fp32" if tensor.dtype == torch.float16 else "fp32 arithmetic"
            raise ModelUtilsError(f"{name}: the values are too large for {remedy}")
