"""Mends the lines of RADV's assembly that its disassembler, which is LLVM's, could not read.

From Mesa 26.3, an instruction in a long encoding of RDNA's names the constant 0 for each source that it does not have.
Debian's LLVM wants zero bits there. It calls the first word invalid, and takes the second for another instruction.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable
from typing import Any

_PROCESSORS = {10: b"gfx1030", 11: b"gfx1100", 12: b"gfx1201"}
_CONSTANT_ZERO = 0x80
_SOURCE_SHIFTS = (18, 9, 0)  # in an instruction's second word, the last source first
_LOOKAHEAD = 8  # lines, within which the disassembler has found its way again

Decoder = Callable[[list[int]], tuple[str, int]]
"""Gives the first instruction among some words, and how many of them it takes: none if it is invalid."""


@functools.cache
def _decoder(generation: int, lanes: int) -> Decoder:
    llvm: Any = ctypes.PyDLL("libvulkan_radeon.so")  # it links LLVM. The GIL is kept, as threads share the context
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        llvm[f"LLVMInitializeAMDGPU{part}"]()
    llvm.LLVMCreateDisasmCPUFeatures.restype = ctypes.c_void_p
    target = b"amdgcn-mesa-mesa3d", _PROCESSORS[generation], b"+wavefrontsize%d" % lanes
    context = ctypes.c_void_p(llvm.LLVMCreateDisasmCPUFeatures(*target, None, 0, None, None))

    def decode(words: list[int]) -> tuple[str, int]:
        code, text = struct.pack(f"<{len(words)}I", *words), ctypes.create_string_buffer(256)
        sizes = [ctypes.c_uint64(size) for size in (len(code), 0, len(text))]
        nbytes = llvm.LLVMDisasmInstruction(context, code, sizes[0], sizes[1], text, sizes[2])
        return text.value.decode(), nbytes // 4

    return decode


def _words(line: str) -> list[int]:
    return [int(word, 16) for word in line.partition(";")[2].split()]


def _line(text: str, words: list[int]) -> str:
    return f"{text:60} ; {' '.join(f'{word:08x}' for word in words)}"


def _read_again(lines: list[str], decode: Decoder) -> tuple[list[str], int]:
    """Returns new lines for the first, which is invalid, and how many of the old ones they replace."""
    encodings = list(itertools.takewhile(bool, map(_words, lines)))
    words, ends = list(itertools.chain(*encodings)), list(itertools.accumulate(map(len, encodings)))
    for shift in _SOURCE_SHIFTS if len(words) > 1 else ():
        if decode(words)[1] or words[1] >> shift & 511 != _CONSTANT_ZERO:
            break
        words[1] ^= _CONSTANT_ZERO << shift
    found, start = [], 0
    while start not in ends:
        text, count = decode(words[start:])
        if not count:
            return lines[:1], 1
        found.append(_line(text, words[start : start + count]))
        start += count
    return found, ends.index(start) + 1


def mended(assembly: str, generation: int | None, lanes: int) -> str:
    """What cannot be mended stays, and the emulator refuses it."""
    if generation not in _PROCESSORS or "(invalid" not in assembly:
        return assembly
    lines, result, at = assembly.splitlines(), list[str](), 0
    while at < len(lines):
        new, used = [lines[at]], 1
        if lines[at].startswith("(invalid"):
            new, used = _read_again(lines[at : at + _LOOKAHEAD], _decoder(generation, lanes))
        result += new
        at += used
    return "\n".join(result)
