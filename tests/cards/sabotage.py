"""Runs on a simulated gfx906. Breaks an opcode or a kernel in several ways, and prints what the check then says."""

import json
import re
from unittest import mock

import numpy as np

from benchmarks.cards import executing
from benchmarks.cards.emulator import dispatch, operations
from benchmarks.cards.simulation import Card
from vk_runtime.kernels.core import kernel

CASE = r"^gemm fp32-fma float32 32x32"
assemble = kernel.assemble


def opcodes(function, *stems):
    return mock.patch.dict(operations.OPERATIONS, dict.fromkeys(stems, function))


def source(pattern, replacement):
    def changed(*arguments):
        text, count = re.subn(pattern, replacement, assemble(*arguments))
        assert count, f"the kernel no longer has {pattern}"
        return text

    return mock.patch.object(kernel, "assemble", changed)


SABOTAGE = {
    "nothing": mock.patch.dict({}),
    "multiply-add": opcodes(lambda a, b, c: a * b, "fma", "mad"),
    "addition": opcodes(np.subtract, "add"),
    "edge of K": source(r"(#define RAGGED\w*) 1", r"\1 0"),
    "last step": source(r"k < (\w*end\w*); k \+= TILE_K", r"k + TILE_K < \1; k += TILE_K"),
}

card, said = Card("gfx906"), {}
for name, sabotage in SABOTAGE.items():
    dispatch._decode.cache_clear()
    with sabotage:
        count, said[name] = executing.execute_all(card, CASE)
    assert count == 1
with source(r"\bbarrier\(\);", ""):
    said["barriers"] = executing.execute_all(card, CASE.replace("32x32", "64x64"))[1]
print(json.dumps(said))
