"""Checks each side's result against the reference's, and lays the figures out."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.protocol import Record
from benchmarks.workloads import Workload

REFERENCES = ("cuda", "cpu", "exact", "portable-exact")  # stock ComfyUI cannot read GGUF
PEERS = {"vulkan": "sdcpp", "portable": "sdcpp-portable"}
# Both sides round, and the sampler amplifies it. A wrong kernel gives 30% or more.
TOLERANCE = {"float32": 0.02, "float16": 0.02}
COARSE_TOLERANCE = 0.08

Results = Mapping[str, Mapping[str, Record]]  # by side, then by the workload's label


def difference(result: np.ndarray, expected: np.ndarray) -> float:
    """As a share of the expected result's RMS."""
    return float(np.sqrt(np.mean((result - expected) ** 2) / np.mean(expected**2)))


def check(record: Record, side: str, workload: Workload, folder: Path) -> None:
    """Sets the record's difference from the reference, and its error if the result is wrong."""
    if record.output is None:
        return
    result = np.load(record.output)
    references = [path for name in REFERENCES if (path := workload.output(folder, name)).exists()]
    if not np.isfinite(result).all():
        record.error = "the result holds inf or NaN"
    elif record.calls is not None and not record.calls["gpu"]:
        record.error = "nothing ran on the GPU"
    elif references and references[0] != Path(record.output):
        record.difference = difference(result, np.load(references[0]))
        if not record.difference <= TOLERANCE.get(record.dtype or "", COARSE_TOLERANCE):
            record.error = "the result differs from the reference"


def _median(record: Record | None) -> float | None:
    return statistics.median(record.times) if record and record.times else None


def _row(side: str, label: str, results: Results) -> list[str]:
    record = results[side][label]
    median = _median(record)

    def figure(value: float | None, form: str, unit: float = 1) -> str:
        return "" if value is None else format(value / unit, form)

    def speed_against(other: str | None) -> str:
        theirs = _median(results.get(other or "", {}).get(label)) if side in PEERS else None
        return f"{theirs / median:.2f}x" if theirs and median else ""

    notes = [f"FAILED: {record.error.splitlines()[0][:100]}"] if record.error else []
    if record.calls and (fallbacks := record.calls["cpu"]):
        notes.append(f"{sum(fallbacks.values())} calls on the CPU: {', '.join(fallbacks)[:100]}")
    if record.calls and (spilled := record.calls["spilled_bytes"]):
        notes.append(f"spilled {spilled >> 20} MiB")
    if record.transfer is not None:
        notes.append(f"{record.offloaded_bytes >> 20} MiB offloaded, whose upload alone takes {record.transfer:.0f} ms")
    if side in PEERS and record.difference is None and not record.error:
        notes.append("no reference")
    return [
        label,
        side,
        figure(median, ".1f"),
        speed_against(PEERS.get(side)),
        speed_against("cuda"),
        figure(record.first, ".2f", 1000),
        figure(record.resizing, ".2f", 1000),
        figure(record.load, ".2f", 1000),
        figure(record.weight_bytes, ".2f", 1 << 30),
        figure(record.peak_vram, ".2f", 1 << 30),
        figure(record.difference, ".2%"),
        "; ".join(notes),
    ]


def table(workloads: Sequence[Workload], results: Results) -> str:
    speeds, costs = ["ms", "vs sd.cpp", "vs CUDA"], ["first s", "new size +s", "load s", "weights GiB", "VRAM GiB"]
    rows = [["workload", "side", *speeds, *costs, "differs", ""]]
    for workload in workloads:
        rows += [_row(side, workload.label, results) for side in results if workload.label in results[side]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<<" + ">" * (len(widths) - 3) + "<"
    return "\n".join("  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows)
