"""The instructions that move values between the lanes of a wave."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from . import alu
from .alu import U32, Action, Result
from .assembly import SPARE, Instruction, Operand
from .waves import Array, Waves

# For each of DPP's controls: the lane that a lane reads, or a negative number if it reads none. A row is 16 lanes.
_SOURCES: dict[str, Callable[[Array, Instruction], Array]] = {
    "quad_perm": lambda lane, given: lane & ~3 | np.array(given.flags("quad_perm"))[lane & 3],
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_xmask": lambda lane, given: lane ^ given.number("row_xmask"),
    "row_bcast": lambda lane, given: (lane & ~given.number("row_bcast")) - 1,
}
_DPP_MODIFIERS = {"row_mask", "bank_mask", "bound_ctrl", "fi", *_SOURCES}


def _gathered(waves: Waves, operand: Operand, lanes: Array) -> Array:
    values = np.broadcast_to(waves.read(operand, U32), waves.active.shape)
    return np.take_along_axis(values, np.broadcast_to(lanes, (len(values), lanes.shape[-1])) % waves.lanes, axis=1)


def _dpp(instruction: Instruction, generation: int) -> Result:
    """Any plain instruction, whose first source comes from another lane."""
    target, source, *others = instruction.operands
    [control] = instruction.modifiers.keys() & _SOURCES
    modifiers = {name: value for name, value in instruction.modifiers.items() if name not in _DPP_MODIFIERS}
    operands = [target, replace(source, index=SPARE), *others]
    plain = alu.decode(replace(instruction, operands=operands, modifiers=modifiers, encoding=""), generation)
    assert isinstance(plain, Result) and plain.target.bits == 32

    def compute(waves: Waves) -> Array:
        lane = np.arange(waves.lanes)
        read = _SOURCES[control](lane, instruction)
        valid = (read >= 0) & (waves.active[:, read] | bool(instruction.number("fi")))
        waves.v[SPARE] = np.where(valid, _gathered(waves, Operand("v", source.index), read), 0)
        enabled = instruction.number("row_mask") >> lane // 16 & instruction.number("bank_mask") >> lane // 4 % 4 & 1
        written = (enabled == 1) & (valid | ("bound_ctrl" in instruction.modifiers))
        return np.where(written, plain.compute(waves).view(U32), waves.read(target, U32))

    return Result(target, compute)


def decode(instruction: Instruction, generation: int) -> Action | None:
    """None for an instruction in which each lane keeps to itself."""
    (target, *sources), stem = instruction.operands, instruction.opcode.removeprefix("v_").removesuffix("_b32")
    if instruction.encoding == "dpp":
        return _dpp(instruction, generation)
    if stem == "readfirstlane":
        return Result(target, lambda waves: _gathered(waves, sources[0], waves.active.argmax(axis=1, keepdims=True)))
    if stem == "readlane":
        return Result(target, lambda waves: _gathered(waves, sources[0], waves.read(sources[1], U32)))
    if stem == "permlane64":
        return Result(target, lambda waves: _gathered(waves, sources[0], np.arange(waves.lanes) ^ 32))
    if stem == "permlanex16":

        def from_the_other_row(waves: Waves) -> Array:
            lane = np.arange(waves.lanes)
            picks = np.where(lane & 8, waves.read(sources[2], U32), waves.read(sources[1], U32)) >> 4 * (lane & 7) & 15
            return _gathered(waves, sources[0], (lane ^ 16) & ~15 | picks)

        return Result(target, from_the_other_row)
    if stem == "writelane":

        def write_lane(waves: Waves) -> None:
            chosen = waves.running & (np.arange(waves.lanes) == waves.read(sources[1], U32))
            np.copyto(waves.v[target.index], waves.read(sources[0], U32), where=chosen)

        return write_lane
    if stem in ("mbcnt_lo_u32", "mbcnt_hi_u32"):

        def count_below(waves: Waves) -> Array:
            below = (np.arange(waves.lanes) - 32 * ("hi" in stem)).clip(0, 32)
            return np.bitwise_count(waves.read(sources[0], U32) & (1 << below) - 1) + waves.read(sources[1], U32)

        return Result(target, count_below)
    return None
