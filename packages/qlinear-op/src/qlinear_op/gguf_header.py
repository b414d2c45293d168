"""The header of a GGUF file. The gguf package's reader needs 15 s and 800 MB for one with a large vocabulary."""

import math
import mmap
import struct
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class Entry(NamedTuple):
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    start: int
    nbytes: int


class Header:
    """Raises ValueError with the reason, as the end of a sentence about the file."""

    def __init__(self, contents: mmap.mmap) -> None:
        self._contents, self._at = contents, 0
        if self._take(4) != b"GGUF":
            raise ValueError("it does not begin with the letters GGUF")
        version, tensors, fields = self._numbers("IQQ")
        if version not in (2, 3):
            raise ValueError("it is big-endian" if version > 0xFFFF else f"it is of version {version}, not 2 or 3")
        self.fields: dict[str, Any] = {self._string(): self._value(*self._numbers("I")) for _ in range(fields)}
        listed = {self._string(): self._entry() for _ in range(tensors)}
        alignment = self.fields.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0 or alignment % 8:
            raise ValueError(f"its alignment is {alignment}")
        first = -(-self._at // alignment) * alignment
        self.entries = {name: entry._replace(start=first + entry.start) for name, entry in listed.items()}
        if any(entry.nbytes and entry.start + entry.nbytes > len(contents) for entry in self.entries.values()):
            raise ValueError("it is cut short")

    def _take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._contents):
            raise ValueError("it is cut short")
        return self._contents[self._at - count : self._at]

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _run(self, code: str, count: int) -> list[Any]:
        data = self._take(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            raise ValueError(f"it has a field of the unknown type {kind}")
        kind, count = self._numbers("IQ")
        return self._run(_NUMBERS[kind], count) if kind in _NUMBERS else [self._value(kind) for _ in range(count)]

    def _entry(self) -> Entry:
        shape = tuple(reversed(self._run("Q", *self._numbers("I"))))
        code, start = self._numbers("IQ")
        if code not in GGML_QUANT_SIZES:
            raise ValueError(f"it has a tensor of the unknown type {code}")
        block, block_bytes = GGML_QUANT_SIZES[code]
        if math.prod(shape[-1:]) % block:
            raise ValueError(f"it has a tensor of shape {shape} in blocks of {block}")
        return Entry(GGMLQuantizationType(code), shape, start, math.prod(shape) // block * block_bytes)
