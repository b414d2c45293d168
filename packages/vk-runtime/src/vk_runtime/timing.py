"""Runs single GEMMs and attentions on a chosen engine, and times them. Calibration and tuning both do that."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .backend.devices import Gpu
from .backend.planning import planned
from .backend.profile import profile
from .kernels.attention.flash import Attention, flash
from .kernels.attention.int8 import packed_values
from .kernels.attention.workgroup import Block, Engines
from .kernels.core.expression import Result, formula
from .kernels.core.integers import ceil_div
from .kernels.core.plan import Plan
from .kernels.core.view import View
from .kernels.gemm.cost_model import Problem, Schedule
from .kernels.gemm.engines import Engine
from .kernels.gemm.gemm import gemm
from .kernels.gemm.loader import strided
from .kernels.gemm.quantize import int8_loader
from .kernels.gemm.workgroup import Tile

INT8_SCALE = 2.0**-5
"""What an int8 code counts for here."""
_BUSY_SECONDS = 1.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 1000


def normal(*shape: int, dtype: torch.dtype) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu")
    return ((values / INT8_SCALE).round().clamp(-127, 127) if dtype == torch.int8 else values).to(dtype)


def as_float(tensor: Tensor) -> Tensor:
    return tensor.float() * (INT8_SCALE if tensor.dtype == torch.int8 else 1)


def is_close(result: Tensor, expected: Tensor, step: float = 0.0) -> bool:
    """Within a few roundings of the largest element: to the result's type, to fp16, or to a coarser `step`."""
    tolerance = 2 * max(torch.finfo(result.dtype).eps, torch.finfo(torch.float16).eps, step)
    return bool((result.cpu() - expected).abs().max() <= tolerance * expected.abs().max())


@planned
def multiply(plan: Plan, a: View, b: View, engine: Engine, tile: Tile | None = None) -> View:
    """a @ b.T in one launch if a tile is given."""
    schedule = Schedule(tile) if tile else None
    load = int8_loader if engine.is_int8 else strided
    epilogue = formula(f"sum * {INT8_SCALE**2}", sum=Result()) if engine.is_int8 else None
    out = plan.empty((a.shape[0], b.shape[0]), torch.float16 if engine.is_int8 else a.dtype)
    gemm(
        plan,
        engine,
        load(a),
        load(b),
        Problem(1, a.shape[0], *b.shape),
        out,
        epilogue,
        schedule=schedule,
    )
    return out


@planned
def int8_values(plan: Plan, value: View) -> View:
    return packed_values(plan, value, value.shape[-1])


@planned
def attend(plan: Plan, query: View, key: View, value: View, engines: Engines, block: Block) -> View:
    """Each is [heads, rows, size], but that V comes from int8_values() where its engine is int8."""
    heads, queries, size = query.shape
    v_size, dtype = (value.shape[-1] // 4, torch.float16) if engines.pv.is_int8 else (value.shape[-1], value.dtype)
    out, qk_scales = plan.empty((heads, queries, v_size), dtype), None
    if engines.qk.is_int8:
        runs = ceil_div(max(queries, key.shape[1]), engines.rows_per_scale)
        scales = plan.table(torch.full((runs, 1), INT8_SCALE, device="cpu")).expand((heads, runs, 1))
        qk_scales = (scales, scales)
    flash(plan, engines, Attention(query, key, value, None, False, size**-0.5, qk_scales), out, 1, block=block)
    return out


class Timer:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._noise: dict[torch.dtype, Tensor] = {}
        self.shrink = 16 if gpu.device.adapter.kind == "cpu" else 1
        """How many times smaller the problems should be, on a software driver."""

    def noise(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """On the device, in memory that it shares with others."""
        count, period = math.prod(shape), (1 << 18) // self.shrink**2 - 16
        if len(self._noise.get(dtype, ())) < count:
            self._noise[dtype] = normal(period, dtype=dtype).to(self._gpu.torch_device).repeat(ceil_div(count, period))
        return self._noise[dtype][:count].view(shape)

    def seconds(self, runs: Sequence[Callable[[], Tensor]]) -> list[float]:
        """Each is one launch. Its shortest time, less that of an empty one.

        A GPU that has been waiting for the compiler runs at a fraction of its clock, and speeds up only under load. So
        all take turns, without a pause, for long enough.
        """
        runs = [self.noise(1, dtype=torch.float32).neg, *runs]
        best, spent = [math.inf] * len(runs), 0.0
        for rounds in itertools.count():
            if rounds >= _FEWEST_ROUNDS and (spent > _BUSY_SECONDS / self.shrink**2 or rounds > _MOST_ROUNDS):
                break
            with profile(self._gpu.torch_device) as timed:
                _empty = runs[0]()  # or it would be dropped
                for run in runs[1:]:
                    run()
            best = [min(pair) for pair in zip(best, timed.steps.values(), strict=True)]
            spent += sum(timed.steps.values())
        return [max(time - best[0], time / 4, 1e-9) for time in best[1:]]
