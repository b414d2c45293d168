"""Decodes the instructions of the vector and the scalar unit that touch no memory."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .assembly import VCC, Instruction, Operand
from .operations import OPERATIONS, SYNONYMS, comparison, convert, fused, half_toward_zero
from .waves import Array, Waves

Action = Callable[[Waves], None]
U16, U32, U64, I64, F16, F32 = map(np.dtype, ("u2", "u4", "u8", "i8", "f2", "f4"))

_NAME = re.compile(r"[vs]_(?:dual_|s_)?(pk_)?(.+?)((?:_[fiub]u?\d+)*)")
_ACCUMULATES = re.compile(r"f?mac|dot\d(c|acc)")
_KNOWN_MODIFIERS = {"op_sel", "op_sel_hi", "neg_lo", "neg_hi", "dst_unused", "clamp", "mul", "div"}
_SETS_SCC = {"not", "and", "or", "xor", "nand", "nor", "xnor", "andn2", "orn2", "lshl", "lshr", "bfe", "abs", "absdiff"}
_CARRIES = re.compile(r"(add|sub)[cb]?(rev)?(_co)?(_ci)?")


@dataclass(frozen=True)
class Result:
    """An instruction with one result. Computing stands apart from writing, as RDNA3 issues two at once."""

    target: Operand
    compute: Callable[[Waves], Array]
    keeps_rest: bool = True

    def __call__(self, waves: Waves) -> None:
        waves.write(self.target, self.compute(waves), self.keeps_rest)


def _dtype(name: str) -> np.dtype:
    return np.dtype(f"{name[0].replace('b', 'u')}{4 if name.endswith('24') else int(name.lstrip('fiub')) // 8}")


def _half(operand: Operand, high: int) -> Operand:
    return replace(operand, shift=16 * high, bits=16)


def _narrowed(operand: Operand, kind: str, high: int, upper_registers_are_halves: bool) -> Operand:
    """The bits that an operand of this type stands for."""
    if kind.endswith("24") and operand.bits == 32:
        return replace(operand, bits=24, sign_extends=kind == "i24")
    if not kind.endswith("16") or operand.bits < 32:
        return operand
    if upper_registers_are_halves and operand.file == "v" and operand.index >= 128:
        return _half(replace(operand, index=operand.index - 128), 1)
    return _half(operand, high)


def _finished(waves: Waves, value: Array, dtype: np.dtype, instruction: Instruction) -> Array:
    """Applies the output modifiers, and rounds."""
    if "mul" in instruction.modifiers or "div" in instruction.modifiers:
        value = value * (instruction.number("mul") or 1 / instruction.number("div"))
    if "clamp" in instruction.modifiers:
        limits = (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        value = np.nan_to_num(value).clip(*limits)
    if dtype == F16 and waves.truncates_halves.any():
        return np.where(waves.truncates_halves, half_toward_zero(value).astype(U16).view(F16), value.astype(F16))
    return convert(value, dtype)


def _plain(instruction: Instruction, stem: str, types: list[str], generation: int) -> Result:
    """Types in a name are the result's and then the sources'. A third source is of the result's."""
    function, selects = OPERATIONS[SYNONYMS.get(stem, stem)], instruction.flags("op_sel")
    if stem.startswith(("pack_", "cvt_pk")):
        types = ["b32", "f32" if stem.startswith("cvt") else "b32"]
    short = generation >= 11 and instruction.encoding == "e32"
    kinds = [types[-1], types[-1], types[0]]
    sources = [
        (_narrowed(operand, kind, high, short), _dtype(kind))
        for operand, kind, high in zip(instruction.operands[1:], kinds, [*selects, 0], strict=False)
    ]
    result, target = _dtype(types[0]), instruction.operands[0]
    if instruction.encoding == "sdwa":
        keeps_rest = instruction.modifiers["dst_unused"] == "UNUSED_PRESERVE"
    else:  # a 16-bit result clears the other half on gfx8, and on gfx9 unless its opcode can select halves
        keeps_rest = generation > 9 or (generation == 9 and (len(sources) == 3 or "op_sel" in instruction.modifiers))
        target = _narrowed(target, types[0], selects[-1], short)
    saturates = "clamp" in instruction.modifiers and result.kind != "f"
    widened = I64 if saturates else result if stem in ("mul", "mad") else None

    def compute(waves: Waves) -> Array:
        values = [waves.read(*source) for source in sources]
        if widened:
            values = [value.astype(widened, copy=False) for value in values]
        return _finished(waves, function(*values), result, instruction)

    return Result(target, compute, keeps_rest)


def _halves(instruction: Instruction, high: int) -> list[Operand]:
    """The sources of the low or the high half of a packed operation."""
    selects = instruction.flags("op_sel_hi" if high else "op_sel", default=high)
    negations = instruction.flags("neg_hi" if high else "neg_lo")
    return [
        replace(_half(operand, select), negated=bool(negated))
        for operand, select, negated in zip(instruction.operands[1:], selects, negations, strict=False)
    ]


def _packed(instruction: Instruction, stem: str, dtype: np.dtype) -> Result:
    function, sources = OPERATIONS[SYNONYMS.get(stem, stem)], [_halves(instruction, high) for high in (0, 1)]

    def compute(waves: Waves) -> Array:
        halves = (function(*(waves.read(source, dtype) for source in each)) for each in sources)
        return OPERATIONS["pack"](*(_finished(waves, half, dtype, instruction) for half in halves))

    return Result(instruction.operands[0], compute)


def _mixed(instruction: Instruction, stem: str) -> Result:
    """A multiply-add in fp32, each of whose sources and whose result may be a half."""
    target, *operands = instruction.operands
    flags = zip(operands, instruction.flags("op_sel"), instruction.flags("op_sel_hi"), strict=False)
    sources = [(_half(operand, high), F16) if is_half else (operand, F32) for operand, high, is_half in flags]
    function, result = OPERATIONS[stem[:3]], F32 if stem.endswith("mix") else F16

    def compute(waves: Waves) -> Array:
        value = function(*(waves.read(*source).astype(F32) for source in sources))
        return _finished(waves, value.astype(F32), result, instruction)

    return Result(target if result == F32 else _half(target, stem.endswith("hi")), compute)


def _dot2(instruction: Instruction) -> Result:
    pairs, addend = [_halves(instruction, high)[:2] for high in (0, 1)], instruction.operands[3]

    def compute(waves: Waves) -> Array:
        total = waves.read(addend, F32)
        for a, b in pairs:
            total = fused(waves.read(a, F16), waves.read(b, F16), total)
        return _finished(waves, total, F32, instruction)

    return Result(instruction.operands[0], compute)


def _dot4(instruction: Instruction, types: list[str]) -> Result:
    target, *factors, addend = instruction.operands
    signed = instruction.flags("neg_lo") if types[1] == "iu8" else [types[1] == "i8"] * 2
    result = _dtype(types[0])

    def compute(waves: Waves) -> Array:
        a, b = (
            waves.read(factor, U32)[..., None].view(np.int8 if sign else np.uint8).astype(np.int32)
            for factor, sign in zip(factors, signed, strict=False)
        )
        return _finished(waves, (a * b).sum(axis=-1, dtype=I64) + waves.read(addend, result), result, instruction)

    return Result(target, compute)


def _with_carry(operands: list[Operand], stem: str, scalar: bool) -> Action:
    """Addition or subtraction. The scalar unit's carry is SCC, and the vector unit's a mask among the operands."""
    target, (a, b, *carry_in) = operands[0], operands[1 if scalar else 2 :]
    a, b = (b, a) if "rev" in stem else (a, b)
    sign, takes_carry = -1 if stem.startswith("sub") else 1, bool(re.match(r"addc|subb|.*_ci", stem))

    def act(waves: Waves) -> None:
        carry = 0 if not takes_carry else waves.read(waves.scc, U32) if scalar else waves.read_mask(*carry_in)
        total = waves.read(a, U32) + sign * (waves.read(b, U32).astype(I64) + carry)
        waves.write(target, total.astype(U32))
        if scalar:
            waves.write(waves.scc, total >> 32 != 0)
        else:
            waves.write_mask(operands[1], total >> 32 != 0)

    return act


def _compare(instruction: Instruction, stem: str, kind: str, generation: int) -> Action:
    family, name = stem.split("_")
    test, short = comparison(name), generation >= 11 and instruction.encoding == "e32"
    operands = zip(instruction.operands[-2:], instruction.flags("op_sel"), strict=False)
    sources = [_narrowed(operand, kind, high, short) for operand, high in operands]

    def act(waves: Waves) -> None:
        truths = test(*(waves.read(source, _dtype(kind)) for source in sources))
        if instruction.opcode.startswith("s_"):
            waves.write(waves.scc, truths)
        elif len(instruction.operands) == 3:
            waves.write_mask(instruction.operands[0], truths)
        if family == "cmpx":
            waves.write_mask(waves.exec, truths)

    return act


def _vector(instruction: Instruction, stem: str, types: list[str], generation: int) -> Action:
    target, *sources = instruction.operands
    if _CARRIES.fullmatch(stem) and len(sources) > 2:
        return _with_carry(instruction.operands, stem, scalar=False)
    if "_mix" in stem:
        return _mixed(instruction, stem)
    if stem.startswith("dot"):
        return _dot2(instruction) if types == ["f32", "f16"] else _dot4(instruction, types)
    if byte := re.fullmatch(r"cvt_f32_ubyte(\d)", stem):
        selected = replace(sources[0], shift=8 * int(byte[1]) + sources[0].shift, bits=8)
        return _plain(replace(instruction, operands=[target, selected]), "cvt", ["f32", "u32"], generation)
    if stem in ("mad", "mad_co") and types[0].endswith("64"):  # nobody reads its carry
        return _plain(replace(instruction, operands=[target, *sources[1:]]), "mad", types, generation)
    if stem == "cndmask":
        mask = sources[2] if len(sources) > 2 else Operand("s", VCC)
        either = [_plain(_moved(instruction, number), "mov", types, generation) for number in (1, 0)]
        return replace(either[0], compute=lambda w: np.where(w.read_mask(mask), *(each.compute(w) for each in either)))
    if stem == "swap":
        return together(
            [
                _plain(replace(instruction, operands=pair), "mov", types, generation)
                for pair in ([target, *sources], [*sources, target])
            ]
        )
    return _plain(instruction, stem, types, generation)


def _moved(instruction: Instruction, number: int) -> Instruction:
    """The same with only one of its sources."""
    selects = instruction.flags("op_sel")
    modifiers = instruction.modifiers | {"op_sel": f"[{selects[number]},{selects[-1]}]"}
    return replace(
        instruction, operands=[instruction.operands[0], instruction.operands[1 + number]], modifiers=modifiers
    )


def _scalar(instruction: Instruction, stem: str, types: list[str], generation: int) -> Action:
    target, *sources = instruction.operands
    dtype = _dtype(types[-1])
    if _CARRIES.fullmatch(stem) and dtype.kind != "f" and dtype.itemsize == 4:
        return _with_carry(instruction.operands, stem, scalar=True)
    if stem == "cselect":
        return Result(target, lambda w: np.where(w.read(w.scc, U32), *(w.read(each, dtype) for each in sources)))
    if stem in ("bitset0", "bitset1"):
        change = OPERATIONS["or" if stem == "bitset1" else "andn2"]
        bit = OPERATIONS["lshl"]
        return Result(
            target, lambda w: change(w.read(target, dtype), bit(np.ones(1, dtype), w.read(sources[0], dtype)))
        )
    shifts = re.fullmatch(r"lshl(\d)_add", stem)
    saves = stem.endswith("_saveexec")
    stem = SYNONYMS.get(stem.removesuffix("_saveexec"), stem.removesuffix("_saveexec"))
    result = None if shifts or saves or stem.startswith("bitcmp") else _plain(instruction, stem, types, generation)

    def act(waves: Waves) -> None:
        values = [waves.read(source, dtype).copy() for source in sources]
        if result:
            result(waves)
            flag = waves.read(target, dtype) != 0 if stem in _SETS_SCC else waves.read(target, dtype) != values[-1]
        elif shifts:
            total = (values[0].astype(U64) << int(shifts[1])) + values[1]
            waves.write(target, total.astype(U32))
            flag = total >> 32 != 0
        elif saves:
            waves.write(target, before := waves.read(waves.exec, dtype).copy())
            waves.write(waves.exec, after := OPERATIONS[stem](values[0], before))
            flag = after != 0
        else:
            flag = OPERATIONS["lshr"](waves.read(target, dtype), values[0]) & 1 == int(stem[-1])
        waves.write(waves.scc, flag)

    sets_scc = stem in _SETS_SCC or (stem in ("min", "max") and dtype.kind != "f")
    return act if result is None or sets_scc else result


def together(halves: list[Result]) -> Action:
    """All read their sources before any writes."""

    def act(waves: Waves) -> None:
        for half, value in [(half, half.compute(waves).copy()) for half in halves]:
            waves.write(half.target, value)

    return act


def set_rounding(text: str) -> Action | None:
    """For an instruction that sets the rounding of fp16 and leaves all else as it starts: fp32 to the nearest."""
    if found := re.fullmatch(r"s_(?:round_mode 0x|setreg_imm32_b32 hwreg\(HW_REG_MODE, 0, 8\), 0xc)([0c])", text):
        return lambda waves: np.copyto(waves.truncates_halves, found[1] == "c", where=waves.running)
    return None


def decode(instruction: Instruction, generation: int) -> Action:
    """Raises KeyError for what it does not know."""
    if unknown := instruction.modifiers.keys() - _KNOWN_MODIFIERS:
        raise KeyError(*unknown)
    packed, stem, suffixes = _NAME.fullmatch(re.sub(r"_(nc|num)(?=_)", "", instruction.opcode)).groups()  # type: ignore[union-attr]
    types, operands = suffixes.split("_")[1:], instruction.operands
    if _ACCUMULATES.fullmatch(stem):
        operands = [*operands, operands[0]]
    if short := re.fullmatch(r"(mov|add|mul|cmp)k(.*)", stem):  # with a constant of 16 bits
        constant = replace(operands[1], bits=16, sign_extends=types[0] == "i32")
        stem, operands = short[1] + short[2], [*operands[:1] * (1 if short[1] in ("mov", "cmp") else 2), constant]
    instruction = replace(instruction, operands=operands)
    if packed:
        return _packed(instruction, stem, _dtype(types[0]))
    if stem.startswith("cmp"):
        return _compare(instruction, stem, types[0], generation)
    return (_vector if instruction.opcode.startswith("v_") else _scalar)(instruction, stem, types, generation)
