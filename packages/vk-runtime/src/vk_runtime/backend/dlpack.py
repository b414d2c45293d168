"""Makes a plain torch.Tensor around an address, by DLPack: three times as fast as set_, and for any device index."""

import ctypes
import functools
import struct
from collections.abc import Sequence

import torch
from torch.utils.dlpack import to_dlpack

from .private import from_dlpack

_EXTENSION_DEVICE = 12
_MOST_DIMENSIONS = 64
# DLManagedTensor: data, device type and index, rank, dtype, shape, strides, byte offset, context, deleter.
_HEADER = struct.Struct("=Qiii4sQQQQQ")
_DTYPE_OFFSET = 20
_CAPSULE_NAME = b"dltensor"

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _dtype_code(dtype: torch.dtype) -> bytes:
    capsule = to_dlpack(torch.empty(1, dtype=dtype, device="cpu"))
    return ctypes.string_at(_capsule_pointer(capsule, _CAPSULE_NAME) + _DTYPE_OFFSET, 4)


class Exporter:
    """Reuses one structure, so callers take turns."""

    def __init__(self, index: int) -> None:
        self._index = index
        memory = (ctypes.c_uint64 * (_HEADER.size // 8 + 2 * _MOST_DIMENSIONS))()
        # PyTorch looks in it for a deleter whenever it frees a tensor, even as the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
        self._address = ctypes.addressof(memory)
        self._bytes = memoryview(memory).cast("B")
        self._words = self._bytes.cast("Q")

    def describe(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> bytes:
        rank, sizes = len(shape), self._address + _HEADER.size
        if rank > _MOST_DIMENSIONS:
            raise RuntimeError(f"A tensor has at most {_MOST_DIMENSIONS} dimensions, not {rank}.")
        code = _dtype_code(dtype)
        header = _HEADER.pack(0, _EXTENSION_DEVICE, self._index, rank, code, sizes, sizes + 8 * rank, 0, 0, 0)
        return header + struct.pack(f"={2 * rank}q", *shape, *strides)

    def tensor(self, description: bytes, address: int) -> torch.Tensor:
        self._bytes[: len(description)] = description
        self._words[0] = address
        return from_dlpack(_new_capsule(self._address, _CAPSULE_NAME, None))
