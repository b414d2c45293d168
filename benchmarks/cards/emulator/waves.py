"""The registers of all of a dispatch's waves. An instruction acts at once on every wave that has reached it."""

from typing import Any

import numpy as np

from .assembly import EXEC, NULL, SCC, SPARE, Operand

type Array = Any
"""A NumPy array, whose dtype the instruction decides."""
_UNWRITTEN = 0x7FC07FC0  # NaN in fp32, bf16 and fp16, and far out of range as an index


class Fault(Exception):
    """The kernel did what a GPU forbids or leaves undefined, or what the emulator does not know."""


class Waves:
    """Vector values have the shape [waves, lanes], and scalar ones [waves, 1]."""

    def __init__(self, count: int, lanes: int) -> None:
        self.lanes = lanes
        self.v = np.full((SPARE + 1, count, lanes), _UNWRITTEN, np.uint32)
        self.s = np.full((NULL + 2, count, 1), _UNWRITTEN, np.uint32)
        self.s[NULL:] = 0
        self.truncates_halves = np.zeros((count, 1), bool)
        """Whether fp16 results are rounded toward zero."""
        self.exec = Operand("s", EXEC, lanes // 32)
        self.scc = Operand("s", SCC)
        self._lane_bits = np.uint64(1) << np.arange(lanes, dtype=np.uint64)
        self.s[EXEC : EXEC + 2] = 0xFFFFFFFF
        self.select(np.ones((count, 1), bool))

    def select(self, running: Array) -> None:
        """Chooses the waves that the following instructions act on."""
        self.running = running
        self.active = running & self.read_mask(self.exec)
        self._all_active = bool(self.active.all())

    def bits(self, operand: Operand, dtype: np.dtype) -> Array:
        """As unsigned integers of 32 or 64 bits. `dtype` says what a constant stands for."""
        found: Array
        if operand.file == "constant":
            if isinstance(operand.value, float):
                constant = np.array([[operand.value]], np.float16 if dtype.itemsize == 2 else np.float32)
                found = constant.view(f"u{constant.itemsize}").astype(np.uint32)
            else:
                found = np.array([[operand.value]], np.int64).astype(np.uint64 if dtype.itemsize == 8 else np.uint32)
        else:
            file = self.v if operand.file == "v" else self.s
            found = file[operand.index]
            if operand.count == 2 and dtype.itemsize == 8:
                return found | file[operand.index + 1].astype(np.uint64) << 32
        if operand.bits < 32:
            found = found << 32 - operand.bits - operand.shift
            found = (found.view(np.int32) if operand.sign_extends else found) >> 32 - operand.bits
        return found.view(f"u{found.itemsize}")

    def read(self, operand: Operand, dtype: np.dtype) -> Array:
        found = self.bits(operand, dtype).astype(f"u{dtype.itemsize}", copy=False)
        sign = 1 << 8 * dtype.itemsize - 1
        if operand.absolute:
            found = found & sign - 1
        return (found ^ sign if operand.negated else found).view(dtype)

    def write(self, operand: Operand, value: Array, keeps_rest: bool = True) -> None:
        """`keeps_rest` says whether the bits that the operand does not select stay, or are cleared."""
        file = self.v if operand.file == "v" else self.s
        where = self.running if operand.file == "s" else self._all_active or self.active
        value = value.view(f"u{value.itemsize}")
        if operand.bits < 32:
            field = (1 << operand.bits) - 1 << operand.shift
            value = value.astype(np.uint32) << operand.shift & field
            value = value | file[operand.index] & 0xFFFFFFFF - field if keeps_rest else value
        if operand.file == "s" and operand.index == NULL:
            return
        np.copyto(file[operand.index], value, "unsafe", where)
        if operand.count == 2:
            np.copyto(file[operand.index + 1], value.astype(np.uint64) >> 32, "unsafe", where)
        if operand.file == "s" and operand.index in (EXEC, EXEC + 1):
            self.select(self.running)

    def read_mask(self, operand: Operand) -> Array:
        """A truth value for each lane."""
        return self.bits(operand, np.dtype(np.uint64)) & self._lane_bits != 0

    def write_mask(self, operand: Operand, truths: Array) -> None:
        self.write(operand, ((truths & self.active) * self._lane_bits).sum(axis=1, keepdims=True))
