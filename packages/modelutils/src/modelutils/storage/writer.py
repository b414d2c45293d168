"""Writes a file so that its destination is always either the old one or the complete new one."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor
from unifiedefficientloader import IncrementalSafetensorsWriter

from modelutils.errors import ModelUtilsError
from modelutils.storage.header import HEADER_LIMIT, METADATA
from modelutils.storage.source import Spec


def check_destination(path: Path, overwrite: bool, size: int = 0) -> None:
    if path.is_dir():
        raise ModelUtilsError(f"{path} is a folder; name the file to write")
    if os.path.lexists(path) and not overwrite:
        raise ModelUtilsError(f"{path} already exists; choose another name or ask to overwrite it (--overwrite)")
    if path.exists() and not path.is_file():
        raise ModelUtilsError(f"{path} is not a regular file, so it cannot be replaced")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if size > (free := shutil.disk_usage(folder).free):
        raise ModelUtilsError(f"{path} needs {size / 1e6:.0f} MB, but its disk has only {free / 1e6:.0f} MB free")


@contextmanager
def replacing(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a temporary sibling of `path`, which takes its place if the block succeeds and is removed if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.stem[:40]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        temporary.touch(exist_ok=False)
        if path.exists():
            shutil.copymode(path, temporary)
            temporary.chmod(temporary.stat().st_mode | 0o200)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        check_destination(path, overwrite)  # it may have appeared in the meantime
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def header_size(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> int:
    """Room for a header of these tensors or smaller ones. UEL would find an overflow only after all the work."""
    if METADATA in specs:
        raise ModelUtilsError(f"a tensor cannot be named {METADATA}")
    offsets = [2 * sum(spec.nbytes for spec in specs.values())] * 2
    entries = {key: {"dtype": "F8_E4M3", "shape": spec.shape, "data_offsets": offsets} for key, spec in specs.items()}
    size = len(json.dumps({METADATA: metadata, **entries}, separators=(",", ":")))
    if size > HEADER_LIMIT:
        raise ModelUtilsError("the output's header would be over the limit of 100 MB")
    return size


class Writer(IncrementalSafetensorsWriter):
    """UEL's writer, made to hold one unit at a time, to report a disk error at once and always to close its file."""

    def __init__(self, path: Path, metadata: Mapping[str, str], header_bytes: int) -> None:
        super().__init__(str(path), dict(metadata), max_header_bytes=header_bytes, max_workers=1)

    def submit(self, tensors: Mapping[str, Tensor]) -> None:
        """Writes in the background, without a copy: the tensors must not be changed afterwards."""
        self.drain()
        self.write_batch(sorted(tensors.items(), key=lambda item: -item[1].element_size()))

    def drain(self) -> None:
        while self._futures:
            self._futures.pop().result()

    def __exit__(self, *failure: object) -> None:
        file = self._file
        try:
            super().__exit__(*failure)
        finally:
            with suppress(OSError):  # only reached with the file open when an error is already on its way
                file.close()
