"""Notices when a file changes whose tensors are mapped into memory, as they then show its new contents."""

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from comfyui_vulkan import bus_errors


class FileChanged(OSError):
    """What was computed from a model's file cannot be trusted."""


def _follow(path: str) -> int:
    """A descriptor for `fstat`, which stays with the file. On Windows, `os.open`'s would forbid renaming it."""
    if sys.platform == "win32":
        import msvcrt

        read_attributes, share_all, open_existing = 0x80, 7, 3
        create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        create_file.restype = ctypes.c_ssize_t
        if (handle := create_file(path, read_attributes, share_all, None, open_existing, 0, None)) == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
    return os.open(path, os.O_RDONLY)


class MappedFile:
    def __init__(self, path: str, tensors: Sequence[Tensor]) -> None:
        self.path = path
        self._descriptor = _follow(path)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self.addresses = bus_errors.file_mapping_at(tensors[0].data_ptr())
        self.faulted = False
        self.abandoned = False
        """Its models have been dropped, as it had changed. From then on, any read of the mapping is a fault."""
        self.chosen_by: str | None = None
        """The input that named it, in the node that loaded it."""
        lease = _Lease(self)
        self._lease = weakref.ref(lease)
        for tensor in tensors:
            notes(tensor)["mapped"] = lease

    @property
    def is_mapped(self) -> bool:
        return self._lease() is not None

    def has_changed(self) -> bool:
        """A file that was renamed, deleted or replaced by another has not: it lives on for those who have mapped it."""
        if self.faulted or self.abandoned:
            return self.faulted
        try:
            now, then = os.fstat(self._descriptor), self._status
        except OSError:  # its disk or its server is gone
            return True
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            return True
        if now.st_ctime_ns != then.st_ctime_ns and now.st_nlink == then.st_nlink and self._is_in_place():
            return True  # rsync --inplace and cp -p set the time of modification themselves
        self._status = now
        return False

    def _is_in_place(self) -> bool:
        return os.path.exists(self.path) and os.path.samestat(os.stat(self.path), self._status)

    def error(self) -> FileChanged:
        if self.abandoned:
            return FileChanged(
                f"{Path(self.path).name} was overwritten, and a node pack still uses what it had loaded from it. "
                "Restart ComfyUI."
            )
        return FileChanged(
            f"{Path(self.path).name} was overwritten, or its disk removed, while this prompt was using it. "
            "Queue the prompt again once the file is complete."
        )


@dataclass(eq=False)
class _Lease:
    """Lives as long as any tensor of a mapping, and so does the mapping."""

    file: MappedFile


_files: weakref.WeakSet[MappedFile] = weakref.WeakSet()
_holders: list[list[MappedFile]] = []


def notes(tensor: Tensor) -> dict[str, Any]:
    """Attributes of the storage behind a plain or a quantised tensor, which all its views share."""
    return vars(getattr(tensor, "_qdata", tensor).untyped_storage())


def is_mapped(tensor: Tensor) -> bool:
    return "mapped" in notes(tensor)


def mark_as_mapped(path: str, tensors: Sequence[Tensor]) -> None:
    """For loaders: says that these tensors are windows on one private mapping of the file."""
    if tensors := [tensor for tensor in tensors if tensor.numel()]:
        _files.add(file := MappedFile(path, tensors))
        for holder in _holders:
            holder.append(file)


@contextmanager
def holding() -> Iterator[list[MappedFile]]:
    """Keeps watching files whose mappings end within the block, for what was copied from them. Gives the new ones."""
    new: list[MappedFile] = []
    _holders.extend([list(_files), new])
    try:
        yield new
    finally:
        del _holders[-2:]


def changed() -> list[MappedFile]:
    return [file for file in list(_files) if file.has_changed()]


def abandon(files: Sequence[MappedFile]) -> None:
    """Call it once their models have been dropped."""
    for file in files:
        file.abandoned, file.faulted = True, False
        if file.is_mapped and file.addresses and (net := catch_bus_errors()):
            net.trap(file.addresses)


@functools.cache
def catch_bus_errors() -> bus_errors.Net | None:
    """From now on a file that was cut short reads as zeros, so the caller must keep asking what has `changed`."""
    return bus_errors.Net(_claim) if bus_errors.SUPPORTED else None


def _claim(address: int) -> range | None:
    for file in list(_files):
        if file.is_mapped and address in file.addresses:
            file.faulted = True
            return file.addresses
    return None
