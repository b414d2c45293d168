"""A kernel's arguments: their GLSL declaration, and their bytes.

A kernel reads each as `args.<name>`. They lie in push constants as far as those reach, then in a small buffer.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .storage import float_bits
from .view import Unsupported, View, collapse

LARGEST_INDEX = 2**31 - 1
"""Kernels count elements in 32 bits, and Divisor holds up to here. Byte addresses have 64."""


@dataclass(frozen=True)
class Divisor:
    """A number to divide by, with the multiplier that replaces the division."""

    value: int

    @property
    def multiplier(self) -> int:
        return (((1 << (self.value - 1).bit_length()) - self.value) << 32) // self.value + 1


@dataclass(frozen=True)
class Index:
    """Maps an element's position in row-major order to its offset: `locate(args.<name>, position)`."""

    axes: tuple[tuple[int, int], ...]
    """(size, stride), innermost first."""

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int]) -> "Index":
        return cls(tuple(collapse(shape, strides)))


@dataclass(frozen=True)
class Read:
    """Declares `read_<name>(position)` for one element, `read_<name>(position, values)` for WIDTH of them, and
    `read_<name>_at(offset)`, whatever the view's dtype and strides."""

    view: View


@dataclass(frozen=True)
class Write:
    """Declares `write_<name>(position, value)` and `write_<name>_at(offset, value)`, beside all that Read does."""

    view: View


@dataclass(frozen=True)
class Address:
    slot: int


Constant = int | float | Divisor | Index | Address | Sequence[int] | Sequence[Divisor]
Argument = Constant | View | Read | Write
"""A bare view is the address of its first element."""


class Packer:
    """Lays out one kernel's arguments."""

    def __init__(self, slots: int, arguments: Mapping[str, Constant], push_bytes: int) -> None:
        self._words: list[int] = []
        self._ranks: set[int] = set()
        members = {name: self._add(value) for name, value in arguments.items()}

        room = (push_bytes - 8 * slots - 4) // 4
        pushed = len(self._words) if len(self._words) <= room else room - 2
        packed = struct.pack(f"<{len(self._words)}I", *self._words)
        self.constants, self.overflow = packed[: 4 * pushed], packed[4 * pushed :]
        words = [
            f"pushed.words[{number}]" if number < pushed else f"Words(pushed.slots[{slots}]).at[{number - pushed}]"
            for number in range(len(self._words))
        ]
        self.defines = {
            "PUSHED": f"uint64_t slots[{slots + bool(self.overflow)}]; uint first_group;"
            + f" uint words[{pushed}];" * bool(pushed),
            "INDEX_TYPES": " ".join(f"DECLARE_INDEX({rank})" for rank in sorted(self._ranks)),
            "ARGUMENT_MEMBERS": " ".join(f"{kind} {name};" for name, (kind, _) in members.items()),
            "ARGUMENT_VALUES": ", ".join(value for _, value in members.values()).format(*words),
        }

    def _word(self, bits: int) -> str:
        if not -LARGEST_INDEX <= bits < 2**32:
            raise Unsupported("a size passes 32 bits")
        self._words.append(bits & 0xFFFFFFFF)
        return f"{{{len(self._words) - 1}}}"

    def _add(self, value: Constant) -> tuple[str, str]:
        """Its GLSL type, and the expression that gives it."""
        if isinstance(value, Address):
            return "uint64_t", f"pushed.slots[{value.slot}]"
        if isinstance(value, float):
            return "float", f"uintBitsToFloat({self._word(float_bits(value))})"
        if isinstance(value, int):
            return "uint", self._word(value)
        if isinstance(value, Divisor):
            return "Divisor", f"Divisor({self._word(value.value)}, {self._word(value.multiplier)})"
        if isinstance(value, Index):
            *inner, (_, outer) = value.axes
            if not inner:
                return "Index0", f"Index0({self._word(outer)})"
            self._ranks.add(len(inner))
            sizes = self._add([Divisor(size) for size, _ in inner])[1]
            strides = self._add([stride for _, stride in inner])[1]
            return f"Index{len(inner)}", f"Index{len(inner)}({sizes}, {strides}, {self._word(outer)})"
        items = [self._add(item) for item in value]
        kind = f"{items[0][0]}[{len(items)}]"
        return kind, f"{kind}({', '.join(text for _, text in items)})"
