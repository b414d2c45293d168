"""The tiles to choose from, by engine."""

from dataclasses import replace

from ...driver.adapter import Adapter
from ..core import tuned
from ..core.plan import Plan
from .cost_model import TileCost
from .engines import DOT4, INT8_MATRIX, PACKED_FP16, Engine
from .workgroup import Tile, for_tile

# Fitted to the times of an H100 and an H200. Each device takes those that suit its registers and shared memory.
_SIMT = {
    Tile(m=128, n=64, k=16, workers_m=16, workers_n=8): TileCost(1.0, 1.25, 8),
    Tile(m=64, n=64, k=16, workers_m=16, workers_n=8): TileCost(0.91, 1.4, 8),
    Tile(m=128, n=32, k=16, workers_m=16, workers_n=8): TileCost(0.76, 2.0, 8),
    Tile(m=32, n=32, k=16, workers_m=8, workers_n=8): TileCost(0.69, 2.15, 8),
    Tile(m=128, n=16, k=16, workers_m=32, workers_n=4): TileCost(0.56, 1.85, 8),
}
_MMA = {
    Tile(m=128, n=128, k=64, workers_m=2, workers_n=2): TileCost(1.0, 1.15, 80),
    Tile(m=128, n=96, k=64, workers_m=2, workers_n=2): TileCost(0.94, 1.3, 80),
    Tile(m=128, n=160, k=64, workers_m=4, workers_n=2): TileCost(0.87, 1.0, 65),
    Tile(m=128, n=128, k=64, workers_m=4, workers_n=2): TileCost(0.82, 1.0, 60),
    Tile(m=256, n=128, k=32, workers_m=4, workers_n=4): TileCost(0.79, 1.0, 45),
    Tile(m=128, n=128, k=64, workers_m=4, workers_n=4): TileCost(0.68, 1.0, 35),
    Tile(m=64, n=64, k=64, workers_m=2, workers_n=2): TileCost(0.61, 1.3, 15),
    Tile(m=128, n=32, k=64, workers_m=4, workers_n=1): TileCost(0.53, 1.5, 40),
    Tile(m=32, n=64, k=128, workers_m=2, workers_n=2): TileCost(0.42, 1.3, 10),
    Tile(m=128, n=16, k=64, workers_m=4, workers_n=1): TileCost(0.33, 1.2, 25),
}
_PACKED_FP16 = {
    Tile(m=128, n=64, k=32, workers_m=16, workers_n=8): TileCost(1.0, 1.45, 20),
    Tile(m=64, n=64, k=32, workers_m=16, workers_n=8): TileCost(0.97, 1.9, 13),
    Tile(m=32, n=32, k=64, workers_m=8, workers_n=8): TileCost(0.85, 2.1, 23),
}
_DOT4 = {
    Tile(m=128, n=64, k=32, workers_m=16, workers_n=8): TileCost(1.0, 1.4, 16),
    Tile(m=64, n=64, k=64, workers_m=16, workers_n=8): TileCost(0.99, 1.55, 16),
    Tile(m=32, n=32, k=64, workers_m=8, workers_n=8): TileCost(0.9, 2.55, 19),
}
_INT8_MMA = {
    Tile(m=128, n=128, k=128, workers_m=2, workers_n=2): TileCost(1.0, 1.15, 280),
    Tile(m=128, n=96, k=128, workers_m=2, workers_n=2): TileCost(0.89, 1.2, 280),
    Tile(m=128, n=128, k=128, workers_m=4, workers_n=2): TileCost(0.81, 1.0, 290),
    Tile(m=256, n=128, k=64, workers_m=4, workers_n=4): TileCost(0.76, 1.0, 270),
    Tile(m=64, n=64, k=128, workers_m=2, workers_n=2): TileCost(0.62, 1.9, 145),
    Tile(m=128, n=128, k=64, workers_m=4, workers_n=4): TileCost(0.54, 1.0, 220),
}
# What tuning tries as well.
_MORE_SIMT = [
    Tile(m=128, n=128, k=16, workers_m=16, workers_n=16),
    Tile(m=128, n=128, k=32, workers_m=16, workers_n=16),
    Tile(m=128, n=128, k=16, workers_m=16, workers_n=16, rolled=True),
    Tile(m=128, n=256, k=16, workers_m=16, workers_n=16),
    Tile(m=128, n=64, k=32, workers_m=16, workers_n=8),
    Tile(m=128, n=64, k=16, workers_m=16, workers_n=16),
    Tile(m=128, n=96, k=16, workers_m=16, workers_n=8),
    Tile(m=64, n=64, k=16, workers_m=8, workers_n=8),
    Tile(m=64, n=64, k=32, workers_m=16, workers_n=8),
    Tile(m=64, n=64, k=16, workers_m=16, workers_n=16),
    Tile(m=32, n=64, k=32, workers_m=8, workers_n=16),
]
_MORE_MMA = [
    Tile(m=128, n=128, k=32, workers_m=2, workers_n=2),
    Tile(m=128, n=128, k=32, workers_m=4, workers_n=2),
    Tile(m=128, n=128, k=32, workers_m=4, workers_n=4),
    Tile(m=256, n=128, k=32, workers_m=4, workers_n=2),
    Tile(m=256, n=128, k=32, workers_m=8, workers_n=4),
    Tile(m=128, n=192, k=64, workers_m=2, workers_n=4),
    Tile(m=64, n=160, k=64, workers_m=2, workers_n=2),
    Tile(m=128, n=64, k=64, workers_m=2, workers_n=2),
    Tile(m=128, n=64, k=32, workers_m=4, workers_n=2),
    Tile(m=64, n=64, k=32, workers_m=2, workers_n=2),
]
_MORE_PACKED_FP16 = [
    Tile(m=128, n=64, k=64, workers_m=16, workers_n=8),
    Tile(m=128, n=64, k=64, workers_m=32, workers_n=8),
    Tile(m=128, n=64, k=32, workers_m=32, workers_n=8),
    Tile(m=64, n=64, k=64, workers_m=16, workers_n=8),
]
_MORE_DOT4 = [
    Tile(m=128, n=64, k=64, workers_m=16, workers_n=8),
    Tile(m=128, n=128, k=64, workers_m=16, workers_n=16),
    Tile(m=128, n=128, k=32, workers_m=16, workers_n=16),
    Tile(m=128, n=128, k=32, workers_m=8, workers_n=16),
    Tile(m=64, n=64, k=64, workers_m=8, workers_n=8),
    Tile(m=128, n=64, k=64, workers_m=16, workers_n=16),
]
_MORE_INT8_MMA = [
    Tile(m=128, n=128, k=64, workers_m=2, workers_n=2),
    Tile(m=128, n=128, k=64, workers_m=4, workers_n=2),
    Tile(m=256, n=128, k=64, workers_m=4, workers_n=2),
    Tile(m=128, n=64, k=128, workers_m=2, workers_n=2),
    Tile(m=128, n=192, k=128, workers_m=2, workers_n=4),
]
# A software driver takes minutes to compile tiles as large as those.
_SOFTWARE_SIMT = [
    Tile(m=64, n=64, k=16, workers_m=16, workers_n=16, rolled=True),
    Tile(m=32, n=32, k=8, workers_m=8, workers_n=8),
]
_SOFTWARE_MMA = [Tile(m=32, n=32, k=32, workers_m=4, workers_n=4), Tile(m=64, n=64, k=8, workers_m=4, workers_n=4)]


def _listed(engine: Engine) -> tuple[dict[Tile, TileCost], list[Tile], list[Tile]]:
    """The defaults, what tuning adds, and those for a software driver."""
    if engine is PACKED_FP16:
        return _PACKED_FP16, _MORE_PACKED_FP16, _SOFTWARE_SIMT
    if engine is DOT4:
        return _DOT4, _MORE_DOT4, [replace(tile, k=2 * tile.k) for tile in _SOFTWARE_SIMT]
    if engine is INT8_MATRIX:
        return _INT8_MMA, _MORE_INT8_MMA, _SOFTWARE_MMA
    return (_MMA, _MORE_MMA, _SOFTWARE_MMA) if engine.matrix_cores else (_SIMT, _MORE_SIMT, _SOFTWARE_SIMT)


def candidates(adapter: Adapter, engine: Engine) -> list[Tile]:
    defaults, more, software = _listed(engine)
    if adapter.kind == "cpu":
        return software
    return [tile for tile in (*defaults, *more) if for_tile(adapter, engine, tile).fits(adapter)]


def subject(engine: Engine) -> str:
    return f"GEMM on {engine.family}"


def in_use(plan: Plan, engine: Engine) -> dict[Tile, TileCost]:
    """Those that tuning kept, or else the defaults."""
    adapter = plan.adapter
    if kept := tuned.recall(plan.target).get(subject(engine)):
        found = {tile: TileCost(*kept[repr(tile)]) for tile in candidates(adapter, engine) if repr(tile) in kept}
        if found:
            return found
    if adapter.kind == "cpu":
        return {candidates(adapter, engine)[0]: TileCost(1, 1, 0)}
    return {tile: cost for tile, cost in _listed(engine)[0].items() if for_tile(adapter, engine, tile).suits(adapter)}
