"""Compiles the catalog for the simulated card, and prints what the driver made of each kernel."""

import contextlib
import re
from pathlib import Path

from vk_runtime import VulkanError
from vk_runtime.driver.executables import spills
from vk_runtime.driver.programs import Shader

from . import catalog, counts
from .binaries import Binary
from .simulation import Card

# Each under RADV's name, then ANV's. RADV rounds its own count of registers up to what the occupancy allows.
_COLUMNS = {
    "regs": ("VGPRs", "Max live registers"),
    "live": ("Pre-Sched VGPRs",),
    "spills": ("Spilled VGPRs", "Spills", "Spill Count"),
    "scratch": ("Scratch size", "Scratch Memory Size"),
    "shared": ("LDS size", "Workgroup Memory Size"),
    "waves": ("Subgroups per SIMD",),
}


def _inner_turns(shader: Shader) -> int | None:
    """A GEMM's only inner loop is that over the chunks of its tile."""
    defined = dict(re.findall(r"#define (SWIZZLE|TILE_K|CHUNK) (\d+)", shader.source))
    return int(defined["TILE_K"]) // int(defined["CHUNK"]) if "SWIZZLE" in defined else None


def _row(binary: Binary, card: str, turns: int | None) -> tuple[str, str]:
    """The figures, and the main loop's instructions by kind."""
    cells = [
        next((binary.statistics[key] for key in keys if key in binary.statistics), "") for keys in _COLUMNS.values()
    ]
    loop = counts.main_loop(binary.assembly, card, turns)
    ratio = f"{'~' * loop.nested}{loop.products_per_slot:.2f}" if loop else ""
    kinds = ", ".join(f"{count} {kind}" for kind, count in loop.instructions.most_common()) if loop else ""
    return "".join(f"{cell:>8}" for cell in (*cells, binary.subgroup_size, ratio)), kinds


def compile_all(card: Card, only: str, tuning: bool, dump: Path | None) -> tuple[int, list[str]]:
    """Returns how many kernels there were, and the failures. A spill is one, but in a kernel that only tuning tries."""
    defaults = {entry.name for entry in catalog.entries(tuning=False)}
    failures, seen = [], set[Shader]()
    for entry in catalog.entries(tuning):
        if not re.search(only, entry.name):
            continue
        launches = []
        try:
            with entry.choice.forced() if entry.choice else contextlib.nullcontext():
                launches = card.launches(entry.run)
        except VulkanError as error:
            failures.append(f"{entry.name}: {error}")
        for step, binary, _ in launches:
            if step.shader in seen:
                continue
            if not seen:
                print("".join(f"{column:>8}" for column in (*_COLUMNS, "lanes", "a slot")), " kernel")
            seen.add(step.shader)
            figures, kinds = _row(binary, card.name, _inner_turns(step.shader))
            print(f"{figures}  {entry.name}: {step.label}{f' [{kinds}]' * bool(kinds)}", flush=True)
            if spills(binary.statistics) and entry.name in defaults:
                failures.append(f"{entry.name}: {step.label} spills")
            if dump:
                dump.mkdir(parents=True, exist_ok=True)
                stem = re.sub(r"\W+", "-", f"{entry.name} {step.label}")
                (dump / f"{stem}.s").write_text(binary.assembly)
                (dump / f"{stem}.comp").write_text(step.shader.source)
    return len(seen), failures
