"""The matrix cores' 16 x 16 x 16 multiply-add, in waves of 32."""

import numpy as np

from .alu import Action
from .assembly import Instruction, Operand
from .waves import Array, Fault, Waves


def _registers(waves: Waves, operand: Operand, count: int, dtype: np.dtype) -> Array:
    """[waves, lanes, registers]. A constant fills every element."""
    if operand.file == "v":
        return np.ascontiguousarray(waves.v[operand.index : operand.index + count].transpose(1, 2, 0))
    word = waves.bits(operand, dtype)
    return np.full((*waves.active.shape, count), word * 0x10001 if dtype.itemsize == 2 else word, np.uint32)


def _factor(waves: Waves, operand: Operand, kind: str, signed: int, generation: int) -> Array:
    """[waves, 16, 16]: A by rows or B by columns. Lanes n and n + 16 hold line n: all of it on RDNA3, half on RDNA4."""
    dtype = np.dtype({"f16": "f2", "bf16": "u2", "iu8": "i1" if signed else "u1"}[kind])
    values = _registers(waves, operand, dtype.itemsize * (4 if generation == 11 else 2), dtype)
    low, high = values[:, :16], values[:, 16:]
    if generation == 11 and (low != high)[waves.running[:, 0]].any():
        raise Fault("the two halves of a wave hold different matrices")
    lines = np.concatenate([low] if generation == 11 else [low, high], axis=2).view(dtype)
    return ((lines.astype(np.uint32) << 16).view(np.float32) if kind == "bf16" else lines).astype(np.float64)


def decode(instruction: Instruction, generation: int) -> Action:
    _, _, result, _, kind = instruction.opcode.split("_")
    dtype, signs = np.dtype({"f32": "f4", "i32": "i4"}[result]), instruction.flags("neg_lo")
    target, a, b, addend = instruction.operands
    if kind != "iu8" and instruction.modifiers:
        raise KeyError(*instruction.modifiers)
    register, lane = np.arange(8), np.arange(32)[:, None]
    rows, columns = 2 * register + lane // 16 if generation == 11 else register + 8 * (lane // 16), lane % 16

    def act(waves: Waves) -> None:
        if (waves.active != waves.running).any():
            raise Fault("a matrix instruction runs in part of a wave")
        left, right = (_factor(waves, each, kind, sign, generation) for each, sign in zip((a, b), signs, strict=False))
        total = (left @ right.swapaxes(1, 2))[:, rows, columns] + _registers(waves, addend, 8, dtype).view(dtype)
        for number in range(8):
            waves.write(Operand("v", target.index + number), total[..., number].astype(dtype))

    return act
