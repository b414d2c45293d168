"""Parses LLVM's syntax for AMD's instructions."""

import re
from dataclasses import dataclass
from typing import Literal

VCC, EXEC, TTMP, SCC, NULL = 106, 126, 108, 128, 130
SPARE = 256
"""A vector register of the emulator's own."""
_LITERAL, _RDNA_VOP3 = 255, 0b110101
_NAMED = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (124, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "src_scc": (SCC, 1),
    "null": (NULL, 2),
}
_REGISTER = re.compile(r"(v|s|ttmp)\[?(\d+)(?::(\d+)\])?(?:\.([lh]))?")
_MODIFIER = re.compile(r" (?:(\w+):(\[[\d,]+\]|-?\w+)|(clamp|offen|row_mirror|row_half_mirror|glc|slc|dlc)\b)")
_UNPRINTED_MOVE = re.compile(r"\(invalid instruction\) *; (d59c[04][08]..)\n.*; 0[02]0[01]01(..)")
_SELECTS = (
    {"DWORD": (0, 32)} | {f"WORD_{n}": (16 * n, 16) for n in range(2)} | {f"BYTE_{n}": (8 * n, 8) for n in range(4)}
)


@dataclass(frozen=True)
class Operand:
    file: Literal["v", "s", "constant"]
    index: int = 0
    count: int = 1
    value: float = 0
    shift: int = 0
    bits: int = 32
    """With `shift`, the part of the register that is meant."""
    sign_extends: bool = False
    negated: bool = False
    absolute: bool = False


@dataclass(frozen=True)
class Instruction:
    opcode: str
    encoding: str
    operands: list[Operand]
    """The destination, if there is one, comes first."""
    modifiers: dict[str, str]

    def number(self, modifier: str) -> int:
        return int(self.modifiers.get(modifier, "0"), 0)

    def flags(self, modifier: str, default: int = 0) -> list[int]:
        """One for each source, such as op_sel:[0,1,0]."""
        return [int(flag) for flag in re.findall(r"\d", self.modifiers.get(modifier, ""))] or [default] * 4


def _operand(text: str, select: str) -> Operand:
    shift, bits = _SELECTS[select]
    bare = re.sub(r"neg\(|sext\(|[|)]|^-(?=[a-z|])", "", text)
    negated = bool(re.match(r"neg|-[a-z|]", text))
    if register := _REGISTER.fullmatch(bare):
        file, first, value = "v" if register[1] == "v" else "s", int(register[2]), 0.0
        index, count = first + TTMP * (register[1] == "ttmp"), int(register[3] or first) - first + 1
        shift, bits = {"l": (0, 16), "h": (16, 16), None: (shift, bits)}[register[4]]
    elif bare in _NAMED:
        file, (index, count), value = "s", _NAMED[bare], 0
    else:
        file, index, count = "constant", 0, 1
        value = 0 if bare == "off" else float(bare) if "." in bare else int(bare, 0)
    return Operand(file, index, count, value, shift, bits, "sext" in text, negated, "|" in text)  # type: ignore[arg-type]


def parse(text: str) -> Instruction:
    modifiers = {name or flag: value for name, value, flag in _MODIFIER.findall(text)}
    name, _, listed = _MODIFIER.sub("", text).partition(" ")
    opcode, encoding = re.fullmatch(r"(.+?)(?:_(e32|e64|sdwa|dpp))?", name).groups("")  # type: ignore[union-attr]
    texts = listed.split(", ")
    # SDWA's selections belong to the destination and the first two sources. A carry may stand between them.
    selects = [modifiers.pop("dst_sel", "DWORD"), *["DWORD"] * (len(texts) - 1)]
    first_source = 2 if len(texts) > 3 and texts[1].startswith("vcc") else 1
    for number in range(2):
        if select := modifiers.pop(f"src{number}_sel", None):
            selects[first_source + number] = select
    return Instruction(opcode, encoding, [*map(_operand, texts, selects)], modifiers)


def _completed(text: str, encoding: list[int]) -> str:
    """LLVM leaves out some of what an instruction on halves says. Its encoding has all of it."""
    if re.match(r"v_(pk_|dot|\w+_mix)", text) and len(encoding) == 3:  # the upper 16 bits of a literal
        parts = text.split(", ")
        for number in range(len(parts) - 1):
            if encoding[1] >> 9 * number & 511 == _LITERAL:
                parts[number + 1] = re.sub(r"[\d.][\w.]*", hex(encoding[2]), parts[number + 1], count=1)
        return ", ".join(parts)
    if re.match(r"v_\w+16", text) and encoding and encoding[0] >> 26 == _RDNA_VOP3 and "op_sel" not in text:
        return f"{text} op_sel:[{','.join(str(encoding[0] >> bit & 1) for bit in range(11, 15))}]"
    return text


def _printed_move(found: re.Match[str]) -> str:
    """LLVM cannot print the long form of v_mov_b16 at all when it selects a half."""
    return f"\tv_mov_b16_e64 v{int(found[1], 16) & 255}, v{int(found[2], 16)} ; {found[1]}"


def listing(assembly: str) -> tuple[list[str], dict[str, int]]:
    """The instructions, and where each label points among them."""
    lines: list[str] = []
    labels = {}
    for line in _UNPRINTED_MOVE.sub(_printed_move, assembly).splitlines():
        text = re.sub(r"/\*.*?\*/|;.*", "", line).strip()
        if text.endswith(":"):
            labels[text[:-1]] = len(lines)
        elif repeats := re.fullmatch(r"\(then repeated (\d+) times\)", text):
            lines += lines[-1:] * int(repeats[1])
        elif line.startswith(("\t", "(invalid")):
            lines.append(_completed(text, [int(word, 16) for word in line.partition(";")[2].split()]))
    return lines, labels
