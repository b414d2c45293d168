"""Everything that we know of particular vendors and drivers. No other file may ask who made a GPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .adapter import Adapter

NO_MATRIX: Mapping[str, Any] = {"matrix_shape": None, "bf16_matrix": False, "int8_matrix_shape": None}


@dataclass(frozen=True)
class Quirk:
    applies: Callable[[Adapter], bool]
    sets: Mapping[str, Any]
    because: str


QUIRKS = [
    Quirk(
        applies=lambda adapter: adapter.driver in ("amd", "amdvlk") and not adapter.bf16_matrix,
        sets=NO_MATRIX,
        because="the driver lists cooperative matrices on cards that only emulate them; bf16 marks real matrix cores",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver in ("nvidia", "nvk"),
        sets={"accumulators_per_thread": 128, "transposing_loads": True},
        because="eight subgroups of 255 registers keep a multiprocessor busy, and its matrix loads can transpose",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver in ("radv", "amd", "amdvlk") and adapter.matrix_shape is not None,
        sets={"accumulators_per_thread": 80},
        because="RDNA3 and later hold several subgroups of 256 registers, where older cards hold one",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver in ("intel", "anv"),
        sets={"accumulators_per_thread": 32},
        because="a subgroup of 32 has 64 registers for each thread",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver == "llvmpipe",
        sets={"subgroup_barriers": False},
        because="it takes one for a barrier of the whole workgroup; its subgroups run in lockstep, and need none",
    ),
]


def apply_quirks(adapter: Adapter) -> Adapter:
    for quirk in QUIRKS:
        if quirk.applies(adapter):
            adapter = replace(adapter, **quirk.sets)
    return adapter
