"""Survives a read of a mapped file that has been cut short, for which Linux would end the process with SIGBUS.

The handler puts zeros in the mapping's place, and the read is repeated. Python's own signal handlers run too late for
that, so this one is a C callback. It runs in the reading thread, which is copying or computing and holds no lock of
the allocator's. Windows needs none, as it lets nobody cut a mapped file.
"""

import ctypes
import mmap
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress

SUPPORTED = sys.platform == "linux"

_SA_SIGINFO = 4
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


class _Info(ctypes.Structure):
    """The start of siginfo_t."""

    _fields_ = (("number", ctypes.c_int), ("error", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_Info), ctypes.c_void_p)


class _Action(ctypes.Structure):
    """struct sigaction."""

    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def file_mapping_at(address: int) -> range:
    """The addresses of the mapping that holds this one. Empty if it is no file's, or the system does not say."""
    with suppress(FileNotFoundError), open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            bounds, _access, _offset, _device, inode, *_ = line.split()
            start, stop = (int(bound, 16) for bound in bounds.split(b"-"))
            if start <= address < stop and int(inode):
                return range(start, stop)
    return range(0)


class Net:
    """`claim` gets the address of each fault. It returns the pages to fill with zeros, or None if they are not ours."""

    def __init__(self, claim: Callable[[int], range | None]) -> None:
        self._libc, self._claim = ctypes.CDLL(None), claim
        self._libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
        self._libc.mmap.restype = ctypes.c_size_t
        self._ours, self._before = _Action(handler=_Handler(self._handle), flags=_SA_SIGINFO), _Action()
        self._libc.sigaction(signal.SIGBUS, ctypes.byref(self._ours), ctypes.byref(self._before))

    def trap(self, addresses: range) -> None:
        """Makes the next access to a mapping a fault, whatever its file holds."""
        with tempfile.TemporaryFile() as empty:
            self._replace(addresses, 0, empty.fileno())

    def _handle(self, number: int, info: "ctypes._Pointer[_Info]", _context: int) -> None:
        addresses = self._claim(info.contents.address) if info.contents.code > 0 else None  # else it came from kill
        if not (addresses and self._replace(addresses, mmap.MAP_ANONYMOUS, -1)):
            self._libc.sigaction(number, ctypes.byref(self._before), None)
            signal.raise_signal(number)

    def _replace(self, addresses: range, flags: int, descriptor: int) -> bool:
        flags |= mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        return bool(self._libc.mmap(addresses.start, len(addresses), access, flags, descriptor, 0) == addresses.start)
