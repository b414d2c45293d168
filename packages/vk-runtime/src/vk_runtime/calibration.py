"""Checks and times each engine on the device at hand, so that no choice rests on a guess about the card."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import timing
from .backend import devices, module
from .backend.devices import DeviceLike
from .driver import cache
from .driver.errors import DeviceLost, VulkanError
from .kernels.attention import int8 as int8_attention
from .kernels.attention.flash import INT8_KIND
from .kernels.core import tuned
from .kernels.core.plan import Plan
from .kernels.gemm import engines, int8, tiles
from .kernels.gemm.cost_model import Problem
from .kernels.gemm.engines import ENGINES, FMA, MANY_USES, Engine
from .kernels.gemm.workgroup import Tile

DROPPABLE = tuple(engine.name for engine in ENGINES if engine is not FMA)
"""The engines that have another to fall back on."""
_LARGE_LAYER = Problem(1, 4096, 4096, 4096)
# With the activations' dtype, and whether int8 adds little to their error.
_WEIGHTS = {
    "fp32": (torch.float32, False),
    "fp16": (torch.float16, False),
    "bf16 and Q8_0": (torch.bfloat16, False),
    "int8, fp8 and six bits or fewer": (torch.bfloat16, True),
}


@dataclass(frozen=True)
class Rating:
    speed: float | None = None
    """Operations a second in a large GEMM."""
    fault: str | None = None


def _best_tile(engine: Engine, device: DeviceLike) -> Tile:
    costs = tiles.in_use(Plan(devices.gpu(device)), engine)
    return max(costs, key=lambda tile: costs[tile].speed)


def _start_check(engine: Engine, device: DeviceLike) -> Callable[[], bool]:
    """Launches a ragged GEMM. What is returned reads its result, and compares that with the CPU's."""
    a, b = (timing.normal(rows, 256, dtype=engine.operand) for rows in (141, 168))
    place = devices.gpu(device).torch_device
    result = timing.multiply(a.to(place), b.to(place), engine, _best_tile(engine, device))
    return lambda: timing.is_close(result, timing.as_float(a) @ timing.as_float(b).T)


def _fault(engine: Engine, device: DeviceLike) -> str | None:
    try:
        return None if _start_check(engine, device)() else "it gave a wrong result"
    except DeviceLost:
        module.reset()
        return "the device was lost"
    except MemoryError:
        raise  # says nothing about the engine
    except VulkanError as error:
        return str(error).partition("\n")[0]


def calibrate(device: DeviceLike = None) -> dict[str, Rating]:
    """Rates each engine that the device offers, by name. One that loses the device makes this reset all devices."""
    adapter = devices.gpu(device).device.adapter
    offered = [
        engine for engine in ENGINES if engine.offered(adapter) and tiles.in_use(Plan(devices.gpu(device)), engine)
    ]
    try:
        _started = [_start_check(engine, device) for engine in offered]  # so that they compile in parallel
        module.synchronize(device)
    except VulkanError:  # it shows again in its own check
        module.reset()
    faults = {engine: _fault(engine, device) for engine in offered}

    timer = timing.Timer(devices.gpu(device))
    m, n, k = 128 * adapter.compute_units // timer.shrink, 2048 // timer.shrink, 2048 // timer.shrink
    runs = {
        engine: functools.partial(
            timing.multiply,
            *(timer.noise(rows, k, dtype=engine.operand) for rows in (m, n)),
            engine,
            _best_tile(engine, device),
        )
        for engine, fault in faults.items()
        if not fault
    }
    speeds = {engine: 2 * m * n * k / time for engine, time in zip(runs, timer.seconds([*runs.values()]), strict=True)}
    return {engine.name: Rating(speeds.get(engine), fault) for engine, fault in faults.items()}


def apply(ratings: Mapping[str, Rating], device: DeviceLike = None) -> None:
    """Until the next reset, the device uses its fastest sound engines, and VKRT_INT8 is `auto` unless it is set."""
    gpu = devices.gpu(device)
    gpu.policy = engines.policy_from_environment("auto")
    gpu.dropped |= {(name, None) for name, rating in ratings.items() if rating.fault}
    if gpu.device.adapter.kind != "cpu":  # a software driver's times follow the load on its host
        gpu.speeds = {name: rating.speed for name, rating in ratings.items() if rating.speed}
    devices.changed()


def drop(names: Iterable[str], kind: str, device: DeviceLike = None) -> None:
    """Keeps one kind of kernel off these engines, until the next reset."""
    devices.gpu(device).dropped |= {(name, kind) for name in names}
    devices.changed()


@contextlib.contextmanager
def in_int8(wanted: bool, device: DeviceLike = None) -> Iterator[None]:
    """For testing a path whatever the user chose: all that can be is multiplied in int8, or no 16-bit weight is."""
    gpu = devices.gpu(device)
    before = gpu.policy
    gpu.policy = "always" if wanted else "off" if engines.policy(Plan(gpu)) == "off" else "auto"
    devices.changed()
    try:
        yield
    finally:
        gpu.policy = before
        devices.changed()


def engine_for(kind: str, dtype: torch.dtype, device: DeviceLike = None) -> str | None:
    """The engine of this kind's large problems. None for an int8 kind that has none."""
    plan = Plan(devices.gpu(device))
    if kind == int8.KIND:
        engine = int8.fastest_engine(plan)
    elif kind == INT8_KIND:
        pair = int8_attention.choose(plan, engines.choose(plan, dtype, "attention", MANY_USES))
        engine = pair.qk if pair else None
    else:
        engine = engines.choose(plan, dtype, kind, MANY_USES)
    return engine.name if engine else None


def engines_by_weight(device: DeviceLike = None) -> dict[str, str]:
    """The engine of a large linear layer, for each type of weight."""
    plan = Plan(devices.gpu(device))
    return {
        weights: (
            int8.choose(plan, dtype, _LARGE_LAYER, coarse=coarse)
            or engines.choose(plan, dtype, "low-bit" if coarse else "linear", MANY_USES)
        ).name
        for weights, (dtype, coarse) in _WEIGHTS.items()
    }


class Memo:
    """Keeps what was found out about a device, until it, its driver, its tuning, PyTorch or a source file changes."""

    def __init__(self, subject: str, sources: Iterable[Path], device: DeviceLike = None) -> None:
        gpu = devices.gpu(device)
        facts = dataclasses.asdict(gpu.device.adapter) | {"total_memory": None, "torch": torch.__version__}
        facts |= {"tuned": tuned.recall(gpu), "exact": engines.policy_from_environment("auto") == "off"}
        key = hashlib.sha256(json.dumps(facts, default=sorted).encode())
        for source in (Path(__file__).parent, *sources):
            for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
                if file.suffix in (".py", ".comp", ".glsl"):
                    key.update(file.read_bytes())
        self._entry = f"{subject}/{key.hexdigest()[:32]}"

    def read(self) -> Any:
        stored = cache.read(self._entry)
        return json.loads(stored) if stored else None

    def write(self, findings: Any) -> None:
        cache.write(self._entry, json.dumps(findings, default=dataclasses.asdict).encode())
