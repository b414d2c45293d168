"""Writes a file so that its destination is always either the old one or the complete new one."""

import json
import os
import shutil
import threading
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from torch import Tensor
from unifiedefficientloader import IncrementalSafetensorsWriter

from modelutils.errors import ModelUtilsError
from modelutils.storage.header import HEADER_LIMIT, METADATA, Spec

_SYNC_INTERVAL = 0.5  # seconds


class Sink(Protocol):
    def submit(self, tensors: Mapping[str, Tensor]) -> None: ...


def destination(path: Path) -> Path:
    """The file that writing to `path` would replace, once its missing folders were made: `new/../x` is `x`."""
    return Path(os.path.realpath(path.parent), path.name)


def check_destination(path: Path, overwrite: bool, size: int = 0) -> None:
    if path.is_dir():
        raise ModelUtilsError(f"{path} is a folder; name the file to write")
    if os.path.lexists(path) and not overwrite:
        raise ModelUtilsError(f"{path} already exists; choose another name, or replace it with --overwrite")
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
        with _syncing(temporary):
            yield temporary
        check_destination(path, overwrite)  # it may have appeared in the meantime
        _replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _replace(new: Path, path: Path) -> None:
    """Windows lets nobody replace or delete a file that is mapped, as ComfyUI's models are, but lets it be renamed.

    The old file then stays, under a name that no loader lists, until a later write to its folder finds it unused.
    """
    try:
        os.replace(new, path)
    except PermissionError:
        if os.name != "nt" or not os.access(path, os.W_OK):
            raise
        try:
            old = path.rename(new.with_suffix(".replaced"))
        except PermissionError:
            raise ModelUtilsError(f"{path} is open in a program; close that, or choose another name") from None
        try:
            new.rename(path)
        except BaseException:
            old.rename(path)
            raise
    if os.name == "nt":
        for old in path.parent.glob(f".*.{'[0-9a-f]' * 8}.replaced"):
            with suppress(OSError):
                old.unlink()


@contextmanager
def _syncing(path: Path) -> Iterator[None]:
    """Has the disk write during the block, so that little is left to wait for at its end, when all is on the disk."""
    done = threading.Event()

    def keep_up() -> None:
        while not done.wait(_SYNC_INTERVAL):
            os.fsync(file.fileno())

    with path.open("r+b") as file, ThreadPoolExecutor(1, "modelutils-sync") as thread:
        syncing = thread.submit(keep_up)
        try:
            yield
        finally:
            done.set()
        syncing.result()  # a disk's error is told only once
        os.fsync(file.fileno())


def _header_size(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> int:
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

    def __init__(self, path: Path, metadata: Mapping[str, str], specs: Mapping[str, Spec]) -> None:
        super().__init__(str(path), dict(metadata), max_header_bytes=_header_size(specs, metadata), max_workers=1)

    def submit(self, tensors: Mapping[str, Tensor]) -> None:
        self.write_batch(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
        while self._futures:
            self._futures.pop().result()

    def __exit__(self, *failure: object) -> None:
        file = self._file
        try:
            super().__exit__(*failure)
        finally:
            with suppress(OSError):  # only reached with the file open when an error is already on its way
                file.close()
