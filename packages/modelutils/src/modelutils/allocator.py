"""What the C library does with freed memory. Only glibc keeps much of it, in a heap for each thread."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_has_one_heap = False


def reuse_freed_memory() -> None:
    """Has glibc keep all threads' freed memory in one heap, for the next tensor.

    Otherwise most tensors get new pages, and unifiedefficientloader holds the GIL while the system provides them.
    It cannot be undone, so it is for a process that does nothing but run tools.
    """
    global _has_one_heap
    if _IS_GLIBC:
        _has_one_heap = True
        for setting, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 1 << 30)):
            ctypes.CDLL(None).mallopt(setting, value)


def release_freed_memory() -> None:
    """Comes before a large tensor, which would get new pages beside those that smaller ones have left in the heaps."""
    if _IS_GLIBC and not _has_one_heap:
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
