"""Counts a kernel's main loop in its assembly: products for each slot of the vector unit.

A slot is the time of one fp32 multiply-add in every lane, so 1.0 is the card's fp32 peak. These are ceilings, not
timings: memory is taken to cost nothing, and each instruction in the loop to run once.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Cost(NamedTuple):
    kind: str
    """The kind of product, or "other"."""
    products: float
    slots: float


@dataclass(frozen=True)
class Loop:
    costs: list[Cost]
    nested: bool
    """It holds further loops, which are counted as one turn."""

    @property
    def products(self) -> float:
        return sum(cost.products for cost in self.costs)

    @property
    def slots(self) -> float:
        return sum(cost.slots for cost in self.costs)

    @property
    def products_per_slot(self) -> float:
        """Only the kind that does most of the work counts. The rest is overhead, such as a flush to fp32."""
        work: Counter[str] = Counter()
        for cost in self.costs:
            work[cost.kind] += cost.products  # type: ignore[assignment]
        main = max(work.values())
        return sum(each for each in work.values() if each > main / 5) / self.slots

    @property
    def instructions(self) -> Counter[str]:
        return Counter(cost.kind for cost in self.costs)


_AMD_PRODUCTS = {
    r"v_(dual_)?dot4": ("dot4", 4),
    r"v_(dual_)?dot2": ("dot2", 2),
    r"v_pk_(fmac?|mul)_f16": ("packed", 2),
    r"v_(dual_)?(fmac?|ma[cd])_(mix_)?f32": ("fp32", 1),
}
_AMD_QUARTER_RATE = re.compile(r"v_((exp|log|rcp|rsq|sqrt|sin|cos)_|mul_(lo|hi)_[iu]32|mad_(co_)?[iu]64)")
_WMMA_PRODUCTS = 16 * 16 * 16 // 32


def amd_cost(instruction: str, rdna4: bool) -> Cost | None:
    """None for an instruction that the vector unit does not run."""
    if not instruction.startswith("v_"):
        return None
    if instruction.startswith("v_wmma"):
        # From AMD's stated peaks: RDNA3 does four products a slot in any type, RDNA4 eight in fp16 and sixteen in int8.
        rate = 4 if not rdna4 else 16 if "iu8" in instruction else 8
        return Cost("wmma", _WMMA_PRODUCTS, _WMMA_PRODUCTS / rate)
    halves = instruction.split(" :: ")  # RDNA3 issues two at once
    found = [product for half in halves for pattern, product in _AMD_PRODUCTS.items() if re.match(pattern, half)]
    if found:
        return Cost(found[0][0], sum(products for _, products in found), 1)
    return Cost("other", 0, 4 if _AMD_QUARTER_RATE.match(instruction) else 1)


# Its opcode, its lanes and the type that it writes: `mad(8) g86<1>F` or, from Mesa 26.3, `mad (8) r86:f`.
_INTEL_INSTRUCTION = re.compile(r"(?:\(\S+\) +)?([a-z]\w*)[\w.]*(?: \w+)? ?\((\d+)(?:\|M\d+)?\)\s+\S*?(?:[>:](\w+))?\s")
_INTEL_NOT_ARITHMETIC = {
    "send",
    "sendc",
    "sync",
    "while",
    "break",
    "cont",
    "if",
    "else",
    "endif",
    "halt",
    "nop",
    "jmpi",
}


def _intel_cost(instruction: str, native_lanes: int) -> Cost | None:
    if not (match := _INTEL_INSTRUCTION.match(instruction)) or match[1] in _INTEL_NOT_ARITHMETIC:
        return None
    opcode, written, slots = match[1], (match[3] or "").upper(), max(1, int(match[2]) / native_lanes)
    if opcode == "dpas":  # 8 rows by a depth of 16 halves or 32 bytes, in 8 slots
        return Cost("dpas", 8 * (32 if written in ("D", "UD") else 16), 8)
    if opcode == "dp4a":
        return Cost("dot4", 4 * slots, slots)
    if opcode == "mad" and written == "HF":
        return Cost("packed", slots, max(1, slots / 2))
    if opcode == "mad" and written == "F":
        return Cost("fp32", slots, slots)
    return Cost("other", 0, slots)


def _loops(lines: list[str]) -> Iterator[range]:
    """From each label to the last jump back to it."""
    labels = {line.removesuffix(":"): number for number, line in enumerate(lines) if line.endswith(":")}
    ends = {}
    for number, line in enumerate(lines):
        if (jump := re.search(r"(?:branch\w* |while ?\(\d+\) +(?:JIP: +)?)(\w+)", line)) and labels[jump[1]] < number:
            ends[labels[jump[1]]] = number
    return (range(start, end) for start, end in ends.items())


def main_loop(assembly: str, card: str, turns: int | None = None) -> Loop | None:
    """The outermost loop with the most products, if any has some. `turns` are those of each loop within it."""
    lines = [line.partition(";")[0].strip() for line in assembly.splitlines()]
    if lines[0] == "BB0:":
        costs = [amd_cost(line, card == "RDNA4") for line in lines]
    else:
        costs = [_intel_cost(line, 16 if card == "ArcB" else 8) for line in lines]
    spans = list(_loops(lines))
    loops = []
    for span in spans:
        inner = [other for other in spans if other.start in span and other != span]
        executed = (costs[number] for part in [span, *inner * ((turns or 1) - 1)] for number in part)
        loops.append(Loop(list(filter(None, executed)), nested=bool(inner) and turns is None))
    return max((loop for loop in loops if loop.products), key=lambda loop: (loop.products, loop.slots), default=None)
