"""Times each tile and attention block on the user's own card, and keeps the winners for that device and driver."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import devices
from .backend.devices import Gpu
from .backend.planning import planned
from .backend.profile import profile
from .driver.errors import DeviceLost, VulkanError
from .kernels.attention import blocks
from .kernels.attention.flash import Attention, flash
from .kernels.attention.workgroup import Block, for_block
from .kernels.core import tuned
from .kernels.core.plan import Plan
from .kernels.core.view import View
from .kernels.gemm import cost_model, engines, tiles
from .kernels.gemm.cost_model import Problem, Schedule, TileCost
from .kernels.gemm.engines import Engine
from .kernels.gemm.gemm import gemm
from .kernels.gemm.loader import strided
from .kernels.gemm.workgroup import Tile

_MOST_TILES = 6  # each costs a few pipelines at the first picture
_LEAST_GAIN = 1.005
_TOLERANCE = 2e-3  # of the largest result; two roundings to fp16
_BUSY_SECONDS = 1.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 1000
_WIDTHS = (32, 128, 320, 640, 768, 1280, 3072, 5120, 12288)
_TYPICAL = [Problem(1, *sizes) for sizes in itertools.product((77, 512, 2048, 4352, 32768), _WIDTHS, _WIDTHS[2::2])]

Choice = TypeVar("Choice", Tile, Block)


@dataclass
class Outcome:
    """What tuning found for one subject, such as the GEMM on one engine."""

    subject: str
    kept: dict[str, list[float]] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)
    """With the reason."""
    timed: dict[str, list[float]] = field(default_factory=dict)


@planned
def _multiply(plan: Plan, a: View, b: View, engine: Engine, tile: Tile) -> View:
    out = plan.empty((a.shape[0], b.shape[0]), a.dtype)
    gemm(plan, engine, strided(a), strided(b), Problem(1, a.shape[0], *b.shape), out, schedule=Schedule(tile))
    return out


@planned
def _attend(plan: Plan, query: View, key: View, value: View, engine: Engine, block: Block) -> View:
    out = plan.empty(query.shape, query.dtype)
    flash(plan, engine, Attention(query, key, value, None, False, query.shape[-1] ** -0.5), out, 1, block=block)
    return out


def _normal(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu").to(dtype)


class _Bench:
    """Runs candidates on one device."""

    def __init__(self, gpu: Gpu, tick: Callable[[], None]) -> None:
        self._gpu, self._tick = gpu, tick
        self._units = gpu.device.adapter.compute_units
        self._shrink = 16 if gpu.device.adapter.kind == "cpu" else 1
        self._noise = torch.empty(0, device="cpu")

    def _filled(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Noise, in memory that it shares with others."""
        count = math.prod(shape)
        if self._noise.dtype != dtype or len(self._noise) < count:
            self._noise = _normal(1 << 20, dtype=dtype).to(self._gpu.torch_device).repeat((count >> 19) + 1)
        return self._noise[:count].view(shape)

    def _seconds(self, runs: Sequence[Callable[[], Tensor]]) -> list[float]:
        """Each is one launch. Its shortest time, less that of an empty one.

        A GPU that has been waiting for the compiler runs at a fraction of its clock, and speeds up only under load. So
        all take turns, without a pause, for long enough.
        """
        runs = [self._filled(1, dtype=self._noise.dtype).neg, *runs]
        best, spent = [math.inf] * len(runs), 0.0
        for rounds in itertools.count():
            if rounds >= _FEWEST_ROUNDS and (spent > _BUSY_SECONDS / self._shrink or rounds > _MOST_ROUNDS):
                break
            with profile(self._gpu.torch_device) as timed:
                _empty = runs[0]()  # or it would be dropped
                for run in runs[1:]:
                    run()
            best = [min(pair) for pair in zip(best, timed.steps.values(), strict=True)]
            spent += sum(timed.steps.values())
        return [max(time - best[0], time / 4, 1e-9) for time in best[1:]]

    def _right(
        self,
        run: Callable[..., Tensor],
        inputs: list[Tensor],
        expected: Tensor,
        engine: Engine,
        choices: list[Choice],
        outcome: Outcome,
    ) -> list[Choice]:
        """The choices that compile and give the expected result."""
        inputs = [tensor.to(self._gpu.torch_device) for tensor in inputs]
        with contextlib.suppress(VulkanError):  # compiles them all at once; a failure shows again below
            for choice in choices:
                run(*inputs, engine, choice)
            self._gpu.device.synchronize()
        for choice in choices:
            try:
                error = (run(*inputs, engine, choice).cpu() - expected).abs().max() / expected.abs().max()
                if not error <= _TOLERANCE:
                    outcome.rejected[repr(choice)] = "it gave a wrong result"
            except DeviceLost:
                raise
            except VulkanError as failure:
                outcome.rejected[repr(choice)] = str(failure)
            self._tick()
        return [choice for choice in choices if repr(choice) not in outcome.rejected]

    def _costs(self, engine: Engine, choices: list[Tile]) -> dict[Tile, TileCost]:
        """From a deep and a shallow GEMM that fill the device, and a deep one with a workgroup for each unit."""
        deep, shallow, dtype = 2048 // self._shrink, 256 // self._shrink, engine.operand

        def waves(tile: Tile) -> int:
            return max(2, 12 * max(1, 16384 // (tile.m * tile.n)) // self._shrink)

        def run(tile: Tile, groups: int, k: int) -> Callable[[], Tensor]:
            tiles_n = max(size for size in range(1, math.isqrt(groups) + 1) if groups % size == 0)
            a = self._filled(groups // tiles_n * tile.m, k, dtype=dtype)
            return functools.partial(_multiply, a, self._filled(tiles_n * tile.n, k, dtype=dtype), engine, tile)

        cases = [(tile, *case) for tile in choices for case in ((waves(tile), deep), (waves(tile), shallow), (1, deep))]
        times = self._seconds([run(tile, each * self._units, k) for tile, each, k in cases])
        each = iter(time / case[1] for time, case in zip(times, cases, strict=True))
        costs = {}
        for tile, long, short, lone in zip(choices, each, each, each, strict=True):
            slope = min(max((long - short) / (deep - shallow), long / deep / 2), long / deep)
            costs[tile] = TileCost(tile.m * tile.n / slope, max(1.0, lone / long), long / slope - deep)
        best = max((cost.speed for cost in costs.values()), default=1.0)
        return {tile: cost._replace(speed=cost.speed / best) for tile, cost in costs.items()}

    def gemm(self, engine: Engine, choices: list[Tile]) -> Outcome:
        outcome, dtype = Outcome(tiles.subject(engine)), engine.operand
        a, b = _normal(301, 256, dtype=dtype), _normal(328, 256, dtype=dtype)
        costs = self._costs(engine, self._right(_multiply, [a, b], a.float() @ b.float().T, engine, choices, outcome))
        outcome.timed = {repr(tile): list(cost) for tile, cost in costs.items()}
        outcome.kept = {repr(tile): list(costs[tile]) for tile in _fewest(costs, engine, self._units)}
        return outcome

    def attention(self, engine: Engine, dtype: torch.dtype, size: int, choices: list[Block]) -> Outcome:
        outcome = Outcome(blocks.subject(engine, size))
        inputs = [_normal(2, 150, size, dtype=dtype), *_normal(2, 2, 301, size, dtype=dtype)]
        expected = F.scaled_dot_product_attention(inputs[0].float(), inputs[1].float(), inputs[2].float())
        right = self._right(_attend, inputs, expected, engine, choices, outcome)
        large = [self._filled(self._units, rows // self._shrink, size, dtype=dtype) for rows in (768, 2048, 2048)]
        times = self._seconds([functools.partial(_attend, *large, engine, block) for block in right])
        outcome.timed = {repr(block): [time] for block, time in zip(right, times, strict=True)}
        outcome.kept = dict(sorted(outcome.timed.items(), key=lambda entry: entry[1])[:1])
        return outcome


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
    """`progress` hears how many candidates are done, and how many there are. Nothing is stored until all are."""
    gpu = devices.gpu(device)
    plan, adapter, done = Plan(gpu), gpu.device.adapter, itertools.count(1)
    bench = _Bench(gpu, lambda: progress(next(done), total) if progress else None)
    jobs: list[functools.partial[Outcome]] = []
    for engine in dict.fromkeys(engines.choose(plan, dtype, "linear") for dtype in (torch.float32, torch.float16)):
        jobs.append(functools.partial(bench.gemm, engine, tiles.candidates(adapter, engine)))
    engine = engines.choose(plan, torch.float16, "attention")
    for size in blocks.HEAD_SIZES[:1] if adapter.kind == "cpu" else blocks.HEAD_SIZES:
        listed = blocks.candidates(adapter, engine, size)
        fitting = [block for block in listed if for_block(plan, engine, block, size, size).fits(adapter)]
        jobs.append(functools.partial(bench.attention, engine, torch.float16, size, fitting))
    total = sum(len(job.args[-1]) for job in jobs)
    outcomes = [job() for job in jobs]
    tuned.remember(gpu, {outcome.subject: outcome.kept for outcome in outcomes})
    devices.changed()
    return outcomes
