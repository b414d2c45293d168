"""Global and shared memory, and the instructions that load and store."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .alu import I64, U32, U64
from .assembly import Instruction, Operand
from .waves import Array, Fault, Waves

_BANKS = 32
_WIDEST_LOAD = 16
_ATOMICS = 1 << 30  # in place of a wave's number: they race with all else, but not with each other
_OPCODE = re.compile(r"(s|ds|flat|global|buffer)_(read|load|write|store)(2|_2addr)?(st64|_stride64)?_(.+)")


class GlobalMemory:
    """`contents` begins at address `start`. `tensors` are the ranges of addresses that a launch may touch."""

    def __init__(self, contents: Array, start: int, tensors: list[range]) -> None:
        self.contents, self._start = contents, np.array(start, U64).view(I64)
        self._firsts, self._ends = np.array(sorted((each.start - start, each.stop - start) for each in tensors)).T

    def locate(self, addresses: Array, where: Array, size: int, stores: bool) -> Array:
        offsets = addresses[where] - self._start
        tensor = np.searchsorted(self._firsts, offsets, side="right") - 1
        # A load may fetch the whole of the aligned 16 bytes that hold a tensor's last element.
        ends = self._ends[tensor] if stores else self._ends[tensor] + _WIDEST_LOAD - 1 & -_WIDEST_LOAD
        if (outside := (tensor < 0) | (offsets + size > ends)).any():
            raise Fault(f"address {addresses[where][outside].view(U64)[0]:#x} lies in none of the launch's tensors")
        return offsets


class _Access(NamedTuple):
    offsets: Array
    size: int
    waves: Array
    stores: bool


class SharedMemory:
    """Every workgroup's, one after another."""

    def __init__(self, groups: int, waves_in_group: int, size: int) -> None:
        self.contents, self._size = np.full(groups * size, 0xFF, np.uint8), size
        self._waves_in_group = waves_in_group
        self._since_barrier: list[_Access] = []
        self.cycles = self.least_cycles = 0
        """That the first wave has kept the banks busy, and that it would have without conflicts."""

    def locate(self, addresses: Array, where: Array, size: int, stores: bool, atomic: bool = False) -> Array:
        addresses = addresses & 0xFFFFFFFF
        if (addresses[where] + size > self._size).any():
            raise Fault(f"shared memory is accessed past its {self._size} bytes")
        self._count_cycles(addresses[0], where[0], size)
        numbers = where.nonzero()[0]
        offsets = addresses[where] + numbers // self._waves_in_group * self._size
        self._since_barrier.append(
            _Access(offsets, size, np.full_like(numbers, _ATOMICS) if atomic else numbers, stores)
        )
        return offsets

    def _count_cycles(self, addresses: Array, active: Array, size: int) -> None:
        """A model: neighbouring lanes are served 128 bytes at a time, a word from each bank, and equal words as one."""
        if active.any():
            together = 32 if size <= 4 else 16 if size == 8 else 8
            words = addresses[active, None] // 4 + np.arange(max(1, size // 4))
            distinct = np.unique(words + (active.nonzero()[0] // together << 20)[:, None])
            turns = np.bincount(
                (distinct >> 20) * _BANKS + distinct % _BANKS, minlength=len(active) // together * _BANKS
            )
            turns = turns.reshape(-1, _BANKS).max(axis=1)
            self.cycles += int(turns.sum())
            self.least_cycles += int(np.count_nonzero(turns))

    def barrier(self) -> None:
        """Between two barriers, no wave may touch a byte that another writes."""
        accesses, self._since_barrier = self._since_barrier, []
        if not any(access.stores for access in accesses):
            return
        unit = min(4, *(access.size for access in accesses))
        writers = np.full(len(self.contents) // unit, -1)
        for offsets, size, waves, stores in sorted(accesses, key=lambda access: not access.stores):
            touched = offsets[:, None] // unit + np.arange(size // unit)
            if stores:
                writers[touched] = np.where(writers[touched] < 0, waves[:, None], writers[touched])
            if ((writers[touched] >= 0) & (writers[touched] != waves[:, None])).any():
                raise Fault("two waves race for shared memory, with no barrier between them")


def _size(suffix: str) -> int:
    if found := re.search(r"dword(?:x(\d+))?", suffix):
        return 4 * int(found[1] or 1)
    found = re.search(r"(?:^|_)[biu](\d+)", suffix)
    return int(found[1]) // 8 if found else 2 if "short" in suffix else 1


def _move(waves: Waves, contents: Array, offsets: Array, where: Array, data: Operand, size: int, stores: bool) -> None:
    """Between memory and as many registers as `size` takes."""
    unit = 4 if size >= 4 and not (offsets & 3).any() else 1
    cells, places = contents.view(f"u{unit}"), offsets[:, None] // unit + np.arange(size // unit)
    registers = (waves.v if data.file == "v" else waves.s)[data.index : data.index + max(1, size // 4)]
    if stores:
        words = np.ascontiguousarray(registers[:, where].T) >> data.shift
        cells[places] = words.view(cells.dtype)[:, : size // unit]
    elif size >= 4:
        registers[:, where] = cells[places].view(U32).T
    else:
        loaded = np.zeros(where.shape, U32)
        loaded[where] = cells[places].view(f"{'i' if data.sign_extends else 'u'}{size}")[:, 0].astype(U32)
        waves.write(data, loaded)


def _raise_shared(waves: Waves, shared: SharedMemory, instruction: Instruction) -> None:
    addresses, values = (np.broadcast_to(waves.read(each, U32), waves.active.shape) for each in instruction.operands)
    offsets = shared.locate(addresses.astype(I64) + instruction.number("offset"), waves.active, 4, True, atomic=True)
    np.maximum.at(shared.contents.view(U32), offsets // 4, values[waves.active])


def decode(instruction: Instruction) -> Callable[[Waves, GlobalMemory, SharedMemory], None]:
    if instruction.opcode == "ds_max_u32":
        return lambda waves, _, shared: _raise_shared(waves, shared, instruction)
    if not (name := _OPCODE.fullmatch(instruction.opcode)):
        raise KeyError(instruction.opcode)
    space, verb, double, wide_stride, suffix = name.groups()
    stores, size, operands = verb in ("write", "store"), _size(suffix), instruction.operands
    if space == "buffer":  # on gfx8, with a descriptor that is a bare address
        terms, data = [operands[1], replace(operands[2], count=2), operands[3]], operands[:1]
    elif stores:
        count = 2 if double else 1
        terms, data = [operands[0], *operands[1 + count :]], operands[1 : 1 + count]
    else:
        terms, data = operands[1:], [replace(operands[0], index=operands[0].index + n * size // 4) for n in range(2)]
    part = {"shift": 16 * ("_hi" in suffix), "bits": 16 if "d16" in suffix else 32}
    data = [replace(each, **part, sign_extends=bool(re.search(r"i\d|sbyte|sshort", suffix))) for each in data]  # type: ignore[arg-type]
    offsets = [instruction.number("offset")]
    if double:
        offsets = [instruction.number(f"offset{n}") * size * (64 if wide_stride else 1) for n in range(2)]

    def act(waves: Waves, memory: GlobalMemory, shared: SharedMemory) -> None:
        addresses = sum(waves.read(term, U64) for term in terms).view(I64)  # type: ignore[union-attr]
        where = waves.running if space == "s" else waves.active
        target = shared if space == "ds" else memory
        for operand, offset in zip(data, offsets, strict=False):
            located = target.locate(np.broadcast_to(addresses + offset, where.shape), where, size, stores)
            _move(waves, target.contents, located, where, operand, size, stores)

    return act
