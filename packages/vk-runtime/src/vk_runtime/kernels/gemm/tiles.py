"""The tiles to choose from, by engine."""

from dataclasses import replace

from ...driver.adapter import Adapter
from ..core import tuned
from ..core.plan import Plan
from .cost_model import TileCost
from .engines import DOT4, INT8_MATRIX, PACKED_FP16, Engine
from .workgroup import Tile, for_tile

_ACCUMULATORS_OF_TIMED_CARDS = 128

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
# Not timed. These come from the instruction counts of AMD's and Intel's compilers, with the costs of similar tiles.
# The longer K halves what flushing to fp32 costs, and the threads are as many as keep a unit of AMD's busy.
_PACKED_FP16_LONG = {Tile(m=128, n=64, k=64, workers_m=32, workers_n=8): TileCost(1.02, 1.45, 20)}
# Where a thread has few registers. dot4 takes twice the K, in a loop, or the compiler would load all of it at once.
_LEAN_SIMT = {
    Tile(m=128, n=64, k=16, workers_m=16, workers_n=16): TileCost(1.0, 1.25, 8),
    Tile(m=64, n=64, k=16, workers_m=16, workers_n=8): TileCost(0.95, 1.4, 8),
    Tile(m=32, n=32, k=16, workers_m=8, workers_n=8): TileCost(0.69, 2.15, 8),
    Tile(m=128, n=16, k=16, workers_m=32, workers_n=4): TileCost(0.56, 1.85, 8),
}
# By the width of a subgroup, where that is less than 32. int8 takes twice the K.
_NARROW_MMA = {
    16: {
        Tile(m=128, n=128, k=32, workers_m=8, workers_n=4): TileCost(1.0, 1.0, 35),
        Tile(m=64, n=64, k=32, workers_m=8, workers_n=2): TileCost(0.65, 1.3, 15),
        Tile(m=128, n=16, k=32, workers_m=16, workers_n=1): TileCost(0.35, 1.2, 25),
    },
    8: {
        Tile(m=128, n=64, k=32, workers_m=8, workers_n=8): TileCost(1.0, 1.0, 35),
        Tile(m=64, n=32, k=32, workers_m=4, workers_n=4): TileCost(0.7, 1.3, 15),
    },
}
# What tuning tries as well.
_MORE_NARROW_MMA = [
    Tile(m=128, n=128, k=64, workers_m=8, workers_n=4),
    Tile(m=128, n=128, k=32, workers_m=8, workers_n=8),
    Tile(m=128, n=128, k=16, workers_m=8, workers_n=8),
    Tile(m=256, n=128, k=32, workers_m=16, workers_n=4),
    Tile(m=128, n=64, k=64, workers_m=8, workers_n=4),
    Tile(m=64, n=64, k=32, workers_m=4, workers_n=4),
]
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


def _listed(adapter: Adapter, engine: Engine) -> tuple[dict[Tile, TileCost], list[Tile]]:
    """The defaults, and what tuning adds."""

    def for_operand(tile: Tile) -> Tile:
        return replace(tile, k=2 * tile.k) if engine.is_int8 else tile

    if engine is PACKED_FP16:
        ample = adapter.accumulators_per_thread >= _ACCUMULATORS_OF_TIMED_CARDS
        return _PACKED_FP16 if ample else _PACKED_FP16_LONG | _PACKED_FP16, _MORE_PACKED_FP16
    if not engine.matrix_cores:
        defaults, more = (_DOT4, _MORE_DOT4) if engine is DOT4 else (_SIMT, _MORE_SIMT)
        lean = {replace(for_operand(tile), rolled=engine is DOT4): cost for tile, cost in _LEAN_SIMT.items()}
        return (lean, [*defaults, *more]) if adapter.few_registers else (defaults, more)
    if narrow := _NARROW_MMA.get(size := adapter.matrix_subgroup_size):
        more = [for_operand(tile) for tile in _MORE_NARROW_MMA if tile.n // tile.workers_n >= size]
        return {for_operand(tile): cost for tile, cost in narrow.items()}, more
    return (_INT8_MMA, _MORE_INT8_MMA) if engine is INT8_MATRIX else (_MMA, _MORE_MMA)


def _defaults(adapter: Adapter, engine: Engine) -> dict[Tile, TileCost]:
    """Those that suit the device. One that takes too much shared memory may suit it with half the K."""
    found: dict[Tile, TileCost] = {}
    for tile, cost in _listed(adapter, engine)[0].items():
        if not for_tile(adapter, engine, tile).leaves_room(adapter):
            tile = replace(tile, k=tile.k // 2)
        if for_tile(adapter, engine, tile).suits(adapter):
            found.setdefault(tile, cost)
    return found


def candidates(adapter: Adapter, engine: Engine) -> list[Tile]:
    if adapter.kind == "cpu":
        software = _SOFTWARE_MMA if engine.matrix_cores else _SOFTWARE_SIMT
        return [replace(tile, k=2 * tile.k) for tile in software] if engine is DOT4 else software
    listed, more = _listed(adapter, engine)
    every = dict.fromkeys([*listed, *_defaults(adapter, engine), *more])
    return [tile for tile in every if for_tile(adapter, engine, tile).fits(adapter)]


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
    return _defaults(adapter, engine)
