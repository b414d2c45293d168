"""Everything that we know of particular vendors and drivers. No other file may ask who made a GPU."""

import re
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
        applies=lambda adapter: adapter.driver == "llvmpipe" and "shaderIntegerDotProduct" in adapter.features,
        sets={"int8_dot": True},
        because="it emulates every instruction alike, and serves to test what real cards run",
    ),
    Quirk(
        applies=lambda adapter: (
            adapter.driver in ("amd", "amdvlk") and not (adapter.mixed_sign_dot or adapter.bf16_matrix)
        ),
        sets=NO_MATRIX,
        because="the driver lists cooperative matrices on cards that only emulate them; these two mark real ones",
    ),
    Quirk(
        applies=lambda adapter: (
            adapter.driver == "anv" and adapter.min_subgroup_size == 8 and not re.search("DG2|ATS|ARL", adapter.name)
        ),
        sets=NO_MATRIX,
        because="Mesa 25.0 lists cooperative matrices on Iris Xe and Meteor Lake, which only emulate them",
    ),
    Quirk(
        applies=lambda adapter: (
            adapter.driver == "radv" and adapter.mesa < (26, 1) and adapter.int8_dot and not adapter.mixed_sign_dot
        ),
        sets={
            "faster_driver": "Mesa 26.1 or newer lets this GPU sum two fp16 products in fp32 with one instruction. "
            "That doubles its peak wherever sums must stay in fp32."
        },
        because="VK_VALVE_shader_mixed_float_dot_product came with 26.1, for the chips that have dot4",
    ),
    Quirk(
        applies=lambda adapter: (
            adapter.matrix_shape is None
            and adapter.int8_matrix_shape is None
            and adapter.mesa < (26, 1)
            and (
                adapter.mixed_sign_dot
                if adapter.driver == "radv"
                else adapter.driver == "anv" and "DG2" in adapter.name
            )
        ),
        sets={
            "faster_driver": "Mesa 26.1 or newer can use this GPU's matrix cores, which this driver leaves idle. "
            "Their peak is at least twice as high."
        },
        because="Debian 12's Mesa offers no cooperative matrices at all, and Debian 13's none on RDNA4",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver in ("nvidia", "nvk"),
        sets={"accumulators_per_thread": 128, "transposing_loads": True},
        because="eight subgroups of 255 registers keep a multiprocessor busy, and its matrix loads can transpose",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver == "nvidia",
        sets={"slow_integer_conversion": True},
        because="an H100 multiplies one row by Q4_K 11% sooner if its codes become floats by way of fp16",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver == "nvidia",
        sets={"rounds_to_bf16": True},
        because="its conversion rounds to the nearest, so attention can spare the instructions that allow for less",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver in ("radv", "amd", "amdvlk") and adapter.matrix_shape is not None,
        sets={"accumulators_per_thread": 80, "shared_memory_budget": 32768},
        because="RDNA3 and later hold several subgroups of 256 registers, and have 64 KiB for two workgroups",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver == "radv" and adapter.mesa >= (25, 3),
        sets={"loads_fragments_by_lane": True},
        because="the driver loads fragments 8 bytes at a time, which reaches only half of the banks of shared memory",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver in ("intel", "anv"),
        sets={"accumulators_per_thread": 32},
        because="a thread has 128 registers at best, and Mesa keeps two copies of a matrix that a loop carries",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver in ("intel", "anv") and adapter.min_subgroup_size == 8,
        sets={"matrix_subgroup_size": 8},
        because="Arc A's matrix cores are 8 lanes wide, and a wider subgroup has no more registers",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver in ("intel", "anv") and adapter.min_subgroup_size == 16,
        sets={"matrix_subgroup_size": 16},
        because="Arc B's matrix cores are 16 lanes wide, and a wider subgroup has no more registers",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver == "anv",
        sets={"splits_fp16_pairs": True, "copies_carried_matrices": True},
        because="its compiler works on scalars, and joins them anew for each matrix instruction",
    ),
    Quirk(
        applies=lambda adapter: adapter.driver not in ("radv", "anv", "nvk", "amd", "amdvlk"),
        sets={"reports_spills": False},
        because="we know no other driver's words for a spill, so waiting for its compiler would tell nothing",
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
