"""A setting of the C library's for a process that does nothing but run tools. It cannot be undone."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h


def reuse_freed_memory() -> None:
    """Has glibc keep all threads' freed memory in one heap, for the next tensor.

    Otherwise most tensors get new pages, and unifiedefficientloader holds the GIL while the system provides them.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 1 << 30)):
            ctypes.CDLL(None).mallopt(setting, value)
