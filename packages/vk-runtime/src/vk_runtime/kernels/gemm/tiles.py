"""Which tile, and how many parts of the depth, finish a product soonest."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ...driver.adapter import Adapter
from ..core import tuned
from ..core.kernel import BYTE_COST
from ..core.plan import Plan
from .engines import Engine, Tile, multiplier


class Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int


class Pace(NamedTuple):
    """How a tile performs."""

    speed: float
    """On a full device, relative to the best tile."""
    lone: float
    """How many times as long a workgroup takes when it has a compute unit to itself, and nothing hides its waits."""
    lead: float
    """Its start and its end, as so much more depth."""


# Fitted to the times of an H100 and an H200. Each device takes those that suit its registers and shared memory.
_PORTABLE = {
    Tile(128, 64, 16, 16, 8): Pace(1.0, 1.25, 8),
    Tile(64, 64, 16, 16, 8): Pace(0.91, 1.4, 8),
    Tile(128, 32, 16, 16, 8): Pace(0.76, 2.0, 8),
    Tile(32, 32, 16, 8, 8): Pace(0.69, 2.15, 8),
    Tile(128, 16, 16, 32, 4): Pace(0.56, 1.85, 8),
}
_MATRIX = {
    Tile(128, 128, 64, 2, 2): Pace(1.0, 1.15, 80),
    Tile(128, 96, 64, 2, 2): Pace(0.94, 1.3, 80),
    Tile(128, 160, 64, 4, 2): Pace(0.87, 1.0, 65),
    Tile(128, 128, 64, 4, 2): Pace(0.82, 1.0, 60),
    Tile(256, 128, 32, 4, 4): Pace(0.79, 1.0, 45),
    Tile(128, 128, 64, 4, 4): Pace(0.68, 1.0, 35),
    Tile(64, 64, 64, 2, 2): Pace(0.61, 1.3, 15),
    Tile(128, 32, 64, 4, 1): Pace(0.53, 1.5, 40),
    Tile(32, 64, 128, 2, 2): Pace(0.42, 1.3, 10),
    Tile(128, 16, 64, 4, 1): Pace(0.33, 1.2, 25),
}
# What tuning tries as well.
_MORE_PORTABLE = [
    Tile(128, 128, 16, 16, 16),
    Tile(128, 128, 32, 16, 16),
    Tile(128, 128, 16, 16, 16, rolled=True),
    Tile(128, 256, 16, 16, 16),
    Tile(128, 64, 32, 16, 8),
    Tile(128, 64, 16, 16, 16),
    Tile(128, 96, 16, 16, 8),
    Tile(64, 64, 16, 8, 8),
    Tile(64, 64, 32, 16, 8),
    Tile(64, 64, 16, 16, 16),
    Tile(32, 64, 32, 8, 16),
]
_MORE_MATRIX = [
    Tile(128, 128, 32, 2, 2),
    Tile(128, 128, 32, 4, 2),
    Tile(128, 128, 32, 4, 4),
    Tile(256, 128, 32, 4, 2),
    Tile(256, 128, 32, 8, 4),
    Tile(128, 192, 64, 2, 4),
    Tile(64, 160, 64, 2, 2),
    Tile(128, 64, 64, 2, 2),
    Tile(128, 64, 32, 4, 2),
    Tile(64, 64, 32, 2, 2),
]
# A software driver takes minutes to compile tiles as large as those.
_SOFTWARE_PORTABLE = [Tile(64, 64, 16, 16, 16, rolled=True), Tile(32, 32, 8, 8, 8)]
_SOFTWARE_MATRIX = [Tile(32, 32, 32, 4, 4), Tile(64, 64, 8, 4, 4)]

_PARTS = (1, 2, 3, 4, 6, 8, 12, 16)
_LEAST_PART = 256
_LAUNCH = 1e6  # what one more launch costs, in operations of one compute unit


def candidates(adapter: Adapter, engine: Engine) -> list[Tile]:
    matrix = engine is Engine.MATRIX
    if adapter.kind == "cpu":
        return _SOFTWARE_MATRIX if matrix else _SOFTWARE_PORTABLE
    listed = [*_MATRIX, *_MORE_MATRIX] if matrix else [*_PORTABLE, *_MORE_PORTABLE]
    return [tile for tile in listed if multiplier(adapter, engine, tile, torch.float16).fits(adapter)]


def subject(engine: Engine) -> str:
    return f"product on {engine.name.lower()}"


def paces(plan: Plan, engine: Engine) -> dict[Tile, Pace]:
    """The tiles in use: those that tuning kept, or else the defaults."""
    adapter = plan.adapter
    if kept := tuned.recall(plan.target).get(subject(engine)):
        found = {tile: Pace(*kept[repr(tile)]) for tile in candidates(adapter, engine) if repr(tile) in kept}
        if found:
            return found
    if adapter.kind == "cpu":
        return {candidates(adapter, engine)[0]: Pace(1, 1, 0)}
    defaults = _MATRIX if engine is Engine.MATRIX else _PORTABLE
    return {
        tile: pace for tile, pace in defaults.items() if multiplier(adapter, engine, tile, torch.float16).suits(adapter)
    }


def estimate(problem: Problem, tile: Tile, parts: int, pace: Pace, engine: Engine, units: int) -> float:
    """The time, in fp32 operations of one compute unit."""
    batches, rows, columns, depth = problem
    groups = batches * -(-rows // tile.rows) * -(-columns // tile.columns) * parts
    steps = -(-depth // (parts * tile.depth))
    each = 2 * tile.rows * tile.columns * (steps * tile.depth + pace.lead) / (pace.speed * engine.value)
    summing = _LAUNCH + BYTE_COST * 8 * parts * batches * rows * columns / units
    return each * (-(-groups // units) + (pace.lone - 1) / -(-groups // units)) + summing * (parts > 1)


def choose(problem: Problem, tiles: Mapping[Tile, Pace], engine: Engine, units: int) -> tuple[float, Tile, int]:
    """The shortest estimate, with its tile and its number of parts."""
    splits = [parts for parts in _PARTS if parts == 1 or problem.depth >= _LEAST_PART * parts]
    options = [
        (estimate(problem, tile, parts, pace, engine, units), tile, parts)
        for tile, pace in tiles.items()
        for parts in splits
    ]
    return min(options, key=lambda option: option[0])
