"""Times each tile and attention block on the user's own card, and keeps the winners for that device and driver."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from . import timing
from .backend import devices
from .backend.devices import Gpu
from .driver.errors import DeviceLost, VulkanError
from .kernels.attention import blocks
from .kernels.attention import int8 as int8_attention
from .kernels.attention.workgroup import Block, Engines, for_block
from .kernels.core import tuned
from .kernels.core.integers import round_up
from .kernels.core.plan import Plan
from .kernels.gemm import cost_model, engines, int8, tiles
from .kernels.gemm.cost_model import Problem, TileCost
from .kernels.gemm.engines import Engine
from .kernels.gemm.workgroup import Tile
from .timing import Timer, as_float, normal

_MOST_TILES = 6  # each costs a few pipelines at the first picture
_LEAST_GAIN = 1.005
_WIDTHS = (32, 128, 320, 640, 768, 1280, 3072, 5120, 12288)
_TYPICAL = [Problem(1, *sizes) for sizes in itertools.product((77, 512, 2048, 4352, 32768), _WIDTHS, _WIDTHS[2::2])]


@dataclass
class Outcome:
    """What tuning found for one subject, such as the GEMM on one engine."""

    subject: str
    kept: dict[str, list[float]] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)
    """With the reason."""
    timed: dict[str, list[float]] = field(default_factory=dict)


class _Bench:
    """Runs candidates on one device."""

    def __init__(self, gpu: Gpu, tick: Callable[[], None]) -> None:
        self._gpu, self._tick, self._timer = gpu, tick, Timer(gpu)
        self._units = gpu.device.adapter.compute_units

    def _right[Choice: (Tile, Block)](
        self,
        run: Callable[[Choice], Tensor],
        expected: Tensor,
        choices: list[Choice],
        outcome: Outcome,
        step: float = 0,
    ) -> list[Choice]:
        """The choices that compile and give the expected result."""
        with contextlib.suppress(VulkanError):  # compiles them all at once; a failure shows again below
            for choice in choices:
                run(choice)
            self._gpu.device.synchronize()
        for choice in choices:
            try:
                if not timing.is_close(run(choice), expected, step):
                    outcome.rejected[repr(choice)] = "it gave a wrong result"
            except DeviceLost:
                raise
            except VulkanError as failure:
                outcome.rejected[repr(choice)] = str(failure)
            self._tick()
        return [choice for choice in choices if repr(choice) not in outcome.rejected]

    def _costs(self, engine: Engine, choices: list[Tile]) -> dict[Tile, TileCost]:
        """From a long and a short K on a full device, and a long K with one workgroup for each compute unit."""
        timer = self._timer
        long_k, short_k = (k * (1 + engine.is_int8) // timer.shrink for k in (2048, 256))

        def waves(tile: Tile) -> int:
            return max(2, 12 * max(1, 16384 // (tile.m * tile.n)) // timer.shrink)

        def run(tile: Tile, groups: int, k: int) -> Callable[[], Tensor]:
            tiles_n = max(size for size in range(1, math.isqrt(groups) + 1) if groups % size == 0)
            a, b = (
                timer.noise(rows, k, dtype=engine.operand) for rows in (groups // tiles_n * tile.m, tiles_n * tile.n)
            )
            return functools.partial(timing.multiply, a, b, engine, tile)

        cases = [
            (tile, *case) for tile in choices for case in ((waves(tile), long_k), (waves(tile), short_k), (1, long_k))
        ]
        times = timer.seconds([run(tile, each * self._units, k) for tile, each, k in cases])
        each = iter(time / case[1] for time, case in zip(times, cases, strict=True))
        costs = {}
        for tile, long, short, lone in zip(choices, each, each, each, strict=True):
            slope = min(max((long - short) / (long_k - short_k), long / long_k / 2), long / long_k)
            costs[tile] = TileCost(tile.m * tile.n / slope, max(1.0, lone / long), long / slope - long_k)
        best = max((cost.speed for cost in costs.values()), default=1.0)
        return {tile: cost._replace(speed=cost.speed / best) for tile, cost in costs.items()}

    def gemm(self, engine: Engine, choices: list[Tile]) -> Outcome:
        outcome = Outcome(tiles.subject(engine))
        a, b = (normal(rows, 256, dtype=engine.operand) for rows in (301, 328))
        run = functools.partial(timing.multiply, a.to(self._gpu.torch_device), b.to(self._gpu.torch_device), engine)
        costs = self._costs(engine, self._right(run, as_float(a) @ as_float(b).T, choices, outcome))
        outcome.timed = {repr(tile): list(cost) for tile, cost in costs.items()}
        outcome.kept = {repr(tile): list(costs[tile]) for tile in _fewest(costs, engine, self._units)}
        return outcome

    def attention(self, pair: Engines, size: int, choices: list[Block]) -> Outcome:
        outcome, timer = Outcome(blocks.subject(pair, size)), self._timer
        qk = (_qk_size(pair, size), torch.int8 if pair.qk.is_int8 else torch.float16)
        operands = (qk, qk, (size, torch.float16))
        inputs = [
            normal(2, rows, width, dtype=dtype) for rows, (width, dtype) in zip((150, 301, 301), operands, strict=True)
        ]
        inputs[2] = inputs[2].flip(1)  # or it would equal the keys

        def attending(query: Tensor, key: Tensor, value: Tensor) -> Callable[[Block], Tensor]:
            value = timing.int8_values(value) if pair.pv.is_int8 else value
            return functools.partial(timing.attend, query, key, value, pair)

        run = attending(*(each.to(self._gpu.torch_device) for each in inputs))
        query, key, value = map(as_float, inputs)
        expected = F.scaled_dot_product_attention(query, key, value)
        right = self._right(run, expected, choices, outcome, 1 / 127 if pair.pv.is_int8 else 0)
        large = [
            timer.noise(self._units, rows // timer.shrink, width, dtype=dtype)
            for rows, (width, dtype) in zip((768, 2048, 2048), operands, strict=True)
        ]
        run = attending(*large)
        times = timer.seconds([functools.partial(run, block) for block in right])
        outcome.timed = {repr(block): [time] for block, time in zip(right, times, strict=True)}
        outcome.kept = dict(sorted(outcome.timed.items(), key=lambda entry: entry[1])[:1])
        return outcome


def _qk_size(pair: Engines, size: int) -> int:
    return round_up(size, int8_attention.HEAD_MULTIPLE) if pair.qk.is_int8 else size


def _fewest(costs: Mapping[Tile, TileCost], engine: Engine, units: int) -> list[Tile]:
    """A few tiles that between them serve GEMMs of many sizes nearly as well as all would."""
    logs = {
        tile: torch.tensor(
            [cost_model.choose(each, {tile: cost}, engine, units)[0] for each in _TYPICAL], device="cpu"
        ).log()
        for tile, cost in costs.items()
    }
    kept: list[Tile] = []
    best = torch.tensor(math.inf, device="cpu")
    while logs and len(kept) < _MOST_TILES:
        tile = min(logs, key=lambda tile: float(logs[tile].minimum(best).mean()))
        better = logs.pop(tile).minimum(best)
        if (best - better).mean() < math.log(_LEAST_GAIN):
            break
        kept, best = [*kept, tile], better
    return kept


def tune(device: devices.DeviceLike = None, progress: Callable[[int, int], None] | None = None) -> list[Outcome]:
    """Tunes the engines in use. Nothing is stored until all are done.

    `progress` hears how many candidates are done, and how many there are.
    """
    gpu = devices.gpu(device)
    plan, adapter, done = Plan(gpu), gpu.device.adapter, itertools.count(1)
    bench = _Bench(gpu, lambda: progress(next(done), total) if progress else None)
    for_fp16 = engines.choose(plan, torch.float16, "linear", engines.MANY_USES)
    in_use = dict.fromkeys(filter(None, (engines.FMA, for_fp16, int8.fastest_engine(plan))))
    jobs = [functools.partial(bench.gemm, engine, tiles.candidates(adapter, engine)) for engine in in_use]
    exact = engines.choose(plan, torch.float16, "attention", engines.MANY_USES)
    pairs = filter(None, (Engines(exact, exact), int8_attention.choose(plan, exact)))
    for pair, size in itertools.product(pairs, blocks.HEAD_SIZES[:1] if adapter.kind == "cpu" else blocks.HEAD_SIZES):
        listed = blocks.candidates(adapter, pair, size)
        fitting = [block for block in listed if for_block(plan, pair, block, _qk_size(pair, size), size).fits(adapter)]
        jobs.append(functools.partial(bench.attention, pair, size, fitting))
    total = sum(len(job.args[-1]) for job in jobs)
    outcomes = [job() for job in jobs]
    tuned.remember(gpu, {outcome.subject: outcome.kept for outcome in outcomes})
    devices.changed()
    return outcomes
