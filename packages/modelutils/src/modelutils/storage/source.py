"""Reads tensors through unifiedefficientloader (UEL), with a true bound on what is in memory."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from unifiedefficientloader import UnifiedSafetensorsLoader

from modelutils.errors import ModelUtilsError
from modelutils.storage.header import check_header

# A UEL stream reads a dozen tensors ahead whatever it is told, and its threads block for ever if it is abandoned with
# a full queue. So a stream is asked only for what is needed now, and never for more than its queue holds.
_KEYS_PER_STREAM = 7


class Spec(NamedTuple):
    """What a header says of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


class Source:
    """A checked input file: its header, and the cursor through which its tensors are read."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ModelUtilsError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        self.path = path
        self.name = path.name
        self._version = self._current_version()
        check_header(path)
        self._loader = loader = UnifiedSafetensorsLoader(str(path), low_memory=True)
        self.metadata: dict[str, str] = dict(loader.metadata() or {})
        keys = loader.keys()
        self.specs = {key: Spec(loader.get_dtype(key), loader.get_shape(key)) for key in keys}

    def read(self, keys: Sequence[str], *, pin: bool = False) -> dict[str, Tensor]:
        """Reads the tensors of one work unit. The caller must `release` them."""
        tensors: dict[str, Tensor] = {}
        try:
            for start in range(0, len(keys), _KEYS_PER_STREAM):
                self._stream(keys[start : start + _KEYS_PER_STREAM], tensors, pin)
            if self._current_version() != self._version:  # UEL reopens the file by name for every stream
                raise ModelUtilsError(f"{self.path} changed while it was being read")
        except BaseException:
            self.release(list(tensors))
            tensors.clear()
            raise
        return tensors

    def release(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._loader.mark_processed(key)

    def close(self) -> None:
        self._loader.close()

    def _stream(self, keys: Sequence[str], into: dict[str, Tensor], pin: bool) -> None:
        producers: list[threading.Thread] = []

        def requests() -> Iterator[str]:
            producers.append(threading.current_thread())  # UEL never joins the thread that runs this
            yield from keys

        try:
            stream = self._loader.async_stream(requests(), batch_size=1, prefetch_batches=1, pin_memory=pin)
            with closing(stream):
                for batch in stream:
                    into.update(batch)
        finally:
            for producer in producers:
                producer.join()

    def _current_version(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


class Ref(NamedTuple):
    """A tensor that has not been read yet."""

    source: Source
    key: str

    @property
    def spec(self) -> Spec:
        return self.source.specs[self.key]

    def __str__(self) -> str:
        return f"{self.key} in {self.source.name}"


Tensors = dict[Ref, Tensor]
