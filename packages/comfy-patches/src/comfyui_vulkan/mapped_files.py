"""Notices when a file changes whose tensors are mapped into memory, as they then show its new contents."""

import functools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from comfyui_vulkan import bus_errors


class FileChanged(OSError):
    """What was computed from a model's file cannot be trusted."""


class MappedFile:
    def __init__(self, path: str, tensors: Sequence[Tensor]) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)  # follows the file when it is renamed
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self.addresses = bus_errors.file_mapping_at(tensors[0].data_ptr())
        self.faulted = False
        self.abandoned = False
        """Its models have been dropped, as it had changed. From then on, any read of the mapping is a fault."""
        self.chosen_by: str | None = None
        """The input that named it, in the node that loaded it."""
        lease = _Lease()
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


class _Lease:
    """Lives as long as any tensor of a mapping, and so does the mapping."""


_files: list[MappedFile] = []
_unchecked: list[MappedFile] = []


def notes(tensor: Tensor) -> dict[str, Any]:
    """Attributes of the storage behind a plain or a quantised tensor, which all its views share."""
    return vars(getattr(tensor, "_qdata", tensor).untyped_storage())


def is_mapped(tensor: Tensor) -> bool:
    return "mapped" in notes(tensor)


def mark_as_mapped(path: str, tensors: Sequence[Tensor]) -> None:
    """For loaders: says that these tensors are windows on one private mapping of the file."""
    if tensors := [tensor for tensor in tensors if tensor.numel()]:
        _files.append(file := MappedFile(path, tensors))
        _unchecked.append(file)
        _net()


def take_new() -> list[MappedFile]:
    """Those mapped since the last call. What was copied from one matters even if the mapping is gone by now."""
    new, _unchecked[:] = _unchecked[:], []
    return new


def changed() -> list[MappedFile]:
    _files[:] = [file for file in _files if file.is_mapped or file.faulted or file in _unchecked]
    return [file for file in _files if file.has_changed()]


def abandon(files: Sequence[MappedFile]) -> None:
    """Call it once their models have been dropped."""
    for file in files:
        file.abandoned, file.faulted = True, False
        if file.is_mapped and file.addresses and (net := _net()):
            net.trap(file.addresses)


@functools.cache
def _net() -> bus_errors.Net | None:
    return bus_errors.Net(_claim) if bus_errors.SUPPORTED else None


def _claim(address: int) -> range | None:
    for file in _files:
        if file.is_mapped and address in file.addresses:
            file.faulted = True
            return file.addresses
    return None
