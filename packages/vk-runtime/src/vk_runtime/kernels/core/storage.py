"""The dtypes that kernels can read and write, and the arithmetic in which each is computed."""

import enum
import functools
import struct
from dataclasses import dataclass

import torch

from .view import Unsupported


class Arithmetic(enum.Enum):
    """Each value is a GLSL type. storage.glsl or float64.glsl converts to it with `to_<type>`."""

    BOOL = "bool"
    INT = "int"
    LONG = "int64_t"
    FLOAT = "float"
    DOUBLE = "Double"
    COMPLEX = "vec2"


@dataclass(frozen=True)
class Storage:
    """storage.glsl has `decode_<name>` and `encode_<name>`."""

    name: str
    arithmetic: Arithmetic


STORAGE = {
    torch.bool: Storage("bool", Arithmetic.BOOL),
    torch.uint8: Storage("u8", Arithmetic.INT),
    torch.int8: Storage("i8", Arithmetic.INT),
    torch.uint16: Storage("u16", Arithmetic.INT),
    torch.int16: Storage("i16", Arithmetic.INT),
    torch.int32: Storage("i32", Arithmetic.INT),
    torch.uint32: Storage("u32", Arithmetic.LONG),
    torch.int64: Storage("i64", Arithmetic.LONG),
    torch.float8_e4m3fn: Storage("e4m3", Arithmetic.FLOAT),
    torch.float8_e5m2: Storage("e5m2", Arithmetic.FLOAT),
    torch.float16: Storage("f16", Arithmetic.FLOAT),
    torch.bfloat16: Storage("bf16", Arithmetic.FLOAT),
    torch.float32: Storage("f32", Arithmetic.FLOAT),
    torch.float64: Storage("f64", Arithmetic.DOUBLE),
    torch.complex64: Storage("c64", Arithmetic.COMPLEX),
}
NATURAL_DTYPE = {
    Arithmetic.BOOL: torch.bool,
    Arithmetic.INT: torch.int32,
    Arithmetic.LONG: torch.int64,
    Arithmetic.FLOAT: torch.float32,
    Arithmetic.DOUBLE: torch.float64,
    Arithmetic.COMPLEX: torch.complex64,
}
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_LARGEST_FLOAT = 3.4028235677973366e38  # and whatever rounds to it


def storage(dtype: torch.dtype) -> Storage:
    if dtype not in STORAGE:
        raise Unsupported(f"no arithmetic on {dtype}")
    return STORAGE[dtype]


def require_floats(*dtypes: torch.dtype) -> None:
    """For kernels that take one of fp16, bf16 and fp32 throughout."""
    if len(set(dtypes)) > 1:
        raise Unsupported("mixed dtypes")
    if dtypes[0] not in FLOATS:
        raise Unsupported(f"no kernel for {dtypes[0]}")


def float_bits(value: float) -> int:
    if abs(value) >= _LARGEST_FLOAT:
        value *= float("inf")
    return int.from_bytes(struct.pack("<f", value), "little")


def scalar_bits(arithmetic: Arithmetic, value: complex) -> int:
    """A Python number as the bits of the arithmetic's natural dtype."""
    if arithmetic is Arithmetic.FLOAT:
        return float_bits(value.real)
    if arithmetic is Arithmetic.DOUBLE:
        return int.from_bytes(struct.pack("<d", value.real), "little")
    if arithmetic is Arithmetic.COMPLEX:
        return float_bits(value.real) | float_bits(value.imag) << 32
    return bool(value) if arithmetic is Arithmetic.BOOL else int(value.real) & (1 << 64) - 1


@functools.cache
def e4m3_overflow() -> int:
    """The code that this PyTorch gives a number too large for e4m3: NaN in some releases, the largest in others."""
    return int(torch.full((), 1e6, device="cpu").to(torch.float8_e4m3fn).view(torch.uint8))
