"""Which tile, and how many parts of the depth, finish a product soonest."""

from collections.abc import Mapping
from typing import NamedTuple

from .multiplier import Tile

# Each tile's speed on a full device, relative to the best.
PORTABLE = {
    Tile(128, 128, 16, 16, 16): 1.0,
    Tile(64, 64, 16, 16, 8): 0.7,
    Tile(128, 16, 16, 32, 4): 0.3,
}
MATRIX = {
    Tile(128, 128, 32, 2, 2): 1.0,
    Tile(64, 64, 32, 2, 2): 0.5,
    Tile(128, 16, 32, 4, 1): 0.2,
}

# A software driver takes minutes to compile tiles as large as those.
SOFTWARE_PORTABLE = {Tile(64, 64, 16, 16, 16, rolled=True): 1.0}
SOFTWARE_MATRIX = {Tile(32, 32, 32, 4, 4): 1.0}


class Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int


def choose(problem: Problem, speeds: Mapping[Tile, float], units: int, matrix: bool) -> tuple[Tile, int]:
    def time(choice: tuple[Tile, int]) -> float:
        tile, parts = choice
        groups = problem.batches * -(-problem.rows // tile.rows) * -(-problem.columns // tile.columns) * parts
        work = -(-groups // units) * tile.rows * tile.columns * (problem.depth / parts + 64) / speeds[tile]
        return work + (parts > 1) * (4e6 + 200 * parts * problem.batches * problem.rows * problem.columns / units)

    splits = [parts for parts in (1, 2, 3, 4, 6, 8, 12, 16) if parts == 1 or problem.depth >= 256 * parts]
    return min(((tile, parts) for tile in speeds for parts in splits), key=time)
