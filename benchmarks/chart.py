"""Draws our times beside stable-diffusion.cpp's: `python -m benchmarks.chart RESULTS.json docs/speed.svg`."""

import argparse
import json
import statistics
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.results import PEERS

TITLES = {"portable": "Without matrix cores", "vulkan": "With matrix cores"}
NAMES = ("comfyui-vulkan", "stable-diffusion.cpp")
COLOURS = ("#1f6feb", "#afb8c1")
WIDTH, MARGIN, LEFT, LONGEST, BAR, ROW = 880, 16, 290, 430, 14, 42

Pair = tuple[str, float, float]
"""A workload, our milliseconds and the peer's."""


def pairs(results: dict[str, Any], side: str) -> Iterator[Pair]:
    """Those of the workloads that both sides finished without a fault."""
    for label, ours in results.get(side, {}).items():
        theirs = results.get(PEERS[side], {}).get(label)
        if theirs and not (ours["error"] or theirs["error"]):
            yield label, statistics.median(ours["times"]), statistics.median(theirs["times"])


def _text(x: float, y: float, text: str, bold: bool = False) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{"bold" if bold else "normal"}">{escape(text)}</text>'


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{BAR}" fill="{colour}"/>'


def _row(y: int, label: str, *times: float) -> Iterator[str]:
    yield _text(MARGIN, y + BAR + 5, label)
    for number, (time, colour) in enumerate(zip(times, COLOURS, strict=True)):
        top, length = y + number * (BAR + 2), LONGEST * time / max(times)
        yield _bar(LEFT, top, length, colour)
        yield _text(LEFT + length + 6, top + BAR - 2, f"{time:,.0f} ms")
    yield _text(WIDTH - 64, y + BAR + 5, f"{times[1] / times[0]:.1f}x", bold=True)


def draw(panels: dict[str, list[Pair]], device: str) -> str:
    shapes = [_text(MARGIN, 24, f"Time of a step or a decode on {device}. Each pair has its own scale.")]
    for number, (name, colour) in enumerate(zip(NAMES, COLOURS, strict=True)):
        shapes += [_bar(x := MARGIN + number * (LEFT - MARGIN), 36, BAR, colour), _text(x + BAR + 6, 48, name)]
    y = 60
    for title, rows in panels.items():
        shapes += [_text(MARGIN, y + 24, title, bold=True), _text(WIDTH - 64, y + 24, "speed")]
        y += 36
        for row in rows:
            shapes += _row(y, *row)
            y += ROW
    style = 'font-family="sans-serif" font-size="13" fill="#1f2328"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 4}" {style}>'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="as `python -m benchmarks --json` writes them")
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    found = {side: rows for side in TITLES if (rows := list(pairs(results, side)))}
    if not found:
        parser.error(f"{options.results} has no workload that both we and stable-diffusion.cpp finished")
    side, ((label, _, _), *_) = next(iter(found.items()))
    device = results[side][label]["device"].removeprefix("vk:0 ")
    options.chart.write_text(draw({TITLES[side]: rows for side, rows in found.items()}, device), encoding="utf-8")


if __name__ == "__main__":
    main()
