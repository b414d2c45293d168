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
from .kernels.attention.blocks import Block
from .kernels.attention.flash import Attention, arrange, flash
from .kernels.core import tuned
from .kernels.core.plan import Plan
from .kernels.core.view import View
from .kernels.gemm import tiles
from .kernels.gemm.engines import Engine, Tile, engine_for
from .kernels.gemm.gemm import gemm
from .kernels.gemm.loader import strided
from .kernels.gemm.tiles import Pace, Problem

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
    """What tuning found for one subject, such as the product on matrix units."""

    subject: str
    kept: dict[str, list[float]] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)
    """With the reason."""
    timed: dict[str, list[float]] = field(default_factory=dict)


@planned
def _multiply(plan: Plan, a: View, b: View, tile: Tile) -> View:
    out = plan.empty((a.shape[0], b.shape[0]), a.dtype)
    gemm(plan, strided(a), strided(b), Problem(1, a.shape[0], *b.shape), a.dtype, out, choice=(tile, 1))
    return out


@planned
def _attend(plan: Plan, query: View, key: View, value: View, block: Block) -> View:
    out = plan.empty(query.shape, query.dtype)
    flash(plan, Attention(query, key, value, None, False, query.shape[-1] ** -0.5), out, 1, block=block)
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
        choices: list[Choice],
        outcome: Outcome,
    ) -> list[Choice]:
        """The choices that compile and give the expected result."""
        inputs = [tensor.to(self._gpu.torch_device) for tensor in inputs]
        with contextlib.suppress(VulkanError):  # compiles them all at once; a failure shows again below
            for choice in choices:
                run(*inputs, choice)
            self._gpu.device.synchronize()
        for choice in choices:
            try:
                error = (run(*inputs, choice).cpu() - expected).abs().max() / expected.abs().max()
                if not error <= _TOLERANCE:
                    outcome.rejected[repr(choice)] = "it gave a wrong result"
            except DeviceLost:
                raise
            except VulkanError as failure:
                outcome.rejected[repr(choice)] = str(failure)
            self._tick()
        return [choice for choice in choices if repr(choice) not in outcome.rejected]

    def _paces(self, choices: list[Tile], dtype: torch.dtype) -> dict[Tile, Pace]:
        """From a deep and a shallow product that fill the device, and a deep one with a workgroup for each unit."""
        deep, shallow = 2048 // self._shrink, 256 // self._shrink

        def crowd(tile: Tile) -> int:
            return max(2, 12 * max(1, 16384 // (tile.rows * tile.columns)) // self._shrink)

        def run(tile: Tile, groups: int, depth: int) -> Callable[[], Tensor]:
            across = max(size for size in range(1, math.isqrt(groups) + 1) if groups % size == 0)
            a = self._filled(groups // across * tile.rows, depth, dtype=dtype)
            return functools.partial(_multiply, a, self._filled(across * tile.columns, depth, dtype=dtype), tile)

        cases = [(tile, *case) for tile in choices for case in ((crowd(tile), deep), (crowd(tile), shallow), (1, deep))]
        times = self._seconds([run(tile, each * self._units, depth) for tile, each, depth in cases])
        each = iter(time / case[1] for time, case in zip(times, cases, strict=True))
        paces = {}
        for tile, long, short, lone in zip(choices, each, each, each, strict=True):
            slope = min(max((long - short) / (deep - shallow), long / deep / 2), long / deep)
            paces[tile] = Pace(tile.rows * tile.columns / slope, max(1.0, lone / long), long / slope - deep)
        best = max((pace.speed for pace in paces.values()), default=1.0)
        return {tile: pace._replace(speed=pace.speed / best) for tile, pace in paces.items()}

    def product(self, engine: Engine, dtype: torch.dtype, choices: list[Tile]) -> Outcome:
        outcome = Outcome(tiles.subject(engine))
        a, b = _normal(301, 256, dtype=dtype), _normal(328, 256, dtype=dtype)
        paces = self._paces(self._right(_multiply, [a, b], a.float() @ b.float().T, choices, outcome), dtype)
        outcome.timed = {repr(tile): list(pace) for tile, pace in paces.items()}
        outcome.kept = {repr(tile): list(paces[tile]) for tile in _fewest(paces, engine, self._units)}
        return outcome

    def attention(self, engine: Engine, dtype: torch.dtype, size: int, choices: list[Block]) -> Outcome:
        outcome = Outcome(blocks.subject(engine, size))
        inputs = [_normal(2, 150, size, dtype=dtype), *_normal(2, 2, 301, size, dtype=dtype)]
        expected = F.scaled_dot_product_attention(inputs[0].float(), inputs[1].float(), inputs[2].float())
        right = self._right(_attend, inputs, expected, choices, outcome)
        large = [self._filled(self._units, rows // self._shrink, size, dtype=dtype) for rows in (768, 2048, 2048)]
        times = self._seconds([functools.partial(_attend, *large, block) for block in right])
        outcome.timed = {repr(block): [time] for block, time in zip(right, times, strict=True)}
        outcome.kept = dict(sorted(outcome.timed.items(), key=lambda entry: entry[1])[:1])
        return outcome


def _fewest(paces: Mapping[Tile, Pace], engine: Engine, units: int) -> list[Tile]:
    """A few tiles that between them serve products of many sizes nearly as well as all would."""
    logs = {
        tile: torch.tensor(
            [tiles.choose(each, {tile: pace}, engine, units)[0] for each in _TYPICAL], device="cpu"
        ).log()
        for tile, pace in paces.items()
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
    for engine, dtype in {engine_for(plan, dtype, "linear"): dtype for dtype in (torch.float32, torch.float16)}.items():
        jobs.append(functools.partial(bench.product, engine, dtype, tiles.candidates(adapter, engine)))
    engine = engine_for(plan, torch.float16, "attention")
    for size in blocks.HEAD_SIZES[:1] if adapter.kind == "cpu" else blocks.HEAD_SIZES:
        listed = blocks.candidates(adapter, engine, size)
        fitting = [block for block in listed if arrange(plan, engine, block, size, size, torch.float16).fits(adapter)]
        jobs.append(functools.partial(bench.attention, engine, torch.float16, size, fitting))
    total = sum(len(job.args[-1]) for job in jobs)
    outcomes = [job() for job in jobs]
    tuned.remember(gpu, {outcome.subject: outcome.kept for outcome in outcomes})
    devices.changed()
    return outcomes
