"""Which tile, and how many splits of K, finish a GEMM soonest. Times are in fp32 operations of one compute unit."""

from collections.abc import Mapping
from typing import NamedTuple

from ..core.integers import ceil_div, round_up
from ..core.kernel import BYTE_COST, LAUNCH_COST
from .engines import Engine
from .workgroup import Tile

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_LEAST_SPLIT_K = 256


class Problem(NamedTuple):
    """`batches` times, A is m x k and B is n x k."""

    batches: int
    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return 2 * self.batches * self.m * self.n * self.k

    @property
    def reuse(self) -> int:
        """How often each element of the less used operand is multiplied."""
        return min(self.m, self.n) if self.k else 0


class TileCost(NamedTuple):
    speed: float
    """On a full device, relative to the engine's best tile."""
    lone_slowdown: float
    """How many times as long a workgroup takes when it has a compute unit to itself, and nothing hides its latency."""
    overhead_k: float
    """Its prologue and epilogue take as long as this much more K."""


class Schedule(NamedTuple):
    tile: Tile
    splits: int = 1


def estimate(problem: Problem, schedule: Schedule, cost: TileCost, engine: Engine, units: int) -> float:
    (batches, m, n, k), (tile, splits) = problem, schedule
    waves = ceil_div(batches * ceil_div(m, tile.m) * ceil_div(n, tile.n) * splits, units)
    k_each = round_up(ceil_div(k, splits), tile.k) + cost.overhead_k
    one_wave = 2 * tile.m * tile.n * k_each / (cost.speed * engine.nominal_speed)
    reduction = LAUNCH_COST + BYTE_COST * 8 * splits * batches * m * n / units
    return one_wave * (waves + (cost.lone_slowdown - 1) / waves) + reduction * (splits > 1)


def choose(problem: Problem, tiles: Mapping[Tile, TileCost], engine: Engine, units: int) -> tuple[float, Schedule]:
    """The shortest estimate, with its schedule."""
    schedules = [
        Schedule(tile, splits)
        for tile in tiles
        for splits in _SPLITS
        if splits == 1 or problem.k >= _LEAST_SPLIT_K * splits
    ]
    timed = [(estimate(problem, each, tiles[each.tile], engine, units), each) for each in schedules]
    return min(timed, key=lambda option: option[0])
