"""Checks each kind of kernel against the CPU on the user's own driver, and times it."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

import qlinear_op
import vk_runtime
from comfyui_vulkan import trials
from comfyui_vulkan.trials import KINDS, Trial
from comfyui_vulkan.vulkan import vk
from vk_runtime import calibration
from vk_runtime.calibration import Rating

# Of the largest element: a few roundings, which a miscompiled kernel misses by far.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.int8: 5e-2}
WARM_UP_SECONDS = 1.5


@dataclass(frozen=True)
class Verdict:
    """How one kind of kernel fared."""

    dropped: Mapping[str, str] = field(default_factory=dict)  # the engines on which it failed, with how
    fault: str | None = None  # why it runs on the CPU
    gpu_seconds: float | None = None
    cpu_seconds: float | None = None

    def __str__(self) -> str:
        if self.fault:
            return f"FAILED, runs on the CPU ({self.fault})"
        failures = "; ".join(f"{engine} ({how})" for engine, how in self.dropped.items())
        text = f"FAILED on {failures}, runs on a slower engine" if failures else "passed"
        if self.gpu_seconds and self.cpu_seconds:
            text += f", {self.cpu_seconds / self.gpu_seconds:.2f}x the CPU's speed"
        return text


class Findings(NamedTuple):
    verdicts: dict[str, Verdict]  # by kind of kernel
    ratings: dict[str, Rating]  # by engine


class _Check:
    """A trial in one dtype."""

    def __init__(self, trial: Trial, dtype: torch.dtype, int8: bool) -> None:
        self.name = f"{trial.name} in {str(dtype).removeprefix('torch.')}"
        self.function, self.inputs, self.dtype = trial.function, trial.inputs(dtype), dtype
        self.tolerance = TOLERANCE[torch.int8 if int8 else dtype]

    @functools.cached_property
    def expected(self) -> torch.Tensor:
        return self.function(*(tensor.float() for tensor in self.inputs)).float()


def enforce(found: Findings, index: int) -> None:
    """Has `vk:index` use its fastest engines, and switches off what failed."""
    calibration.apply(found.ratings, index)
    for kind, verdict in found.verdicts.items():
        calibration.drop(verdict.dropped, kind, index)
        if verdict.fault:
            vk.disable(kind, f"switched off ({verdict.fault})", device=index)


def examine(index: int, *, fresh: bool, timed: bool) -> Findings:
    """Tests `vk:index`, or recalls the last timed results unless `fresh`. They are enforced."""
    memo = calibration.Memo("self-tests", (Path(qlinear_op.__path__[0]), Path(__file__), Path(trials.__file__)), index)
    if not fresh and (stored := memo.read()):
        verdicts, ratings = stored
        found = Findings(
            {kind: Verdict(**fields) for kind, fields in verdicts.items()},
            {engine: Rating(**fields) for engine, fields in ratings.items()},
        )
    else:
        found, device = Findings({}, calibration.calibrate(index)), torch.device("vk", index)
        enforce(found, index)
        _compile_together(found, checks := _checks(device), device)
        for name in checks:
            _examine(name, checks[name], device, found)
        if timed:
            found.verdicts.update(_timed(found.verdicts, device))
        vk_runtime.statistics.take()
        vk.empty_cache()
        if timed:
            memo.write(found)
    enforce(found, index)
    return found


def _checks(device: torch.device) -> dict[str, list[_Check]]:
    """For each kind that the device has."""
    software = vk.get_device_properties(device).kind == "cpu"  # which would take a minute over them all
    with calibration.in_int8(True, device):
        kinds = {name: kind for name, kind in KINDS.items() if calibration.engine_for(name, torch.float16, device)}
    return {
        name: [
            _Check(trial, dtype, kind.int8)
            for trial in (kind.edges if software else [*kind.edges, kind.typical, *kind.variants])
            for dtype in trial.dtypes
        ]
        for name, kind in kinds.items()
    }


def _examine(name: str, checks: list[_Check], device: torch.device, found: Findings) -> None:
    """Adds the kind's verdict. After each failure it is tried on the next engine, and the CPU comes last."""
    kind, verdict = KINDS[name], Verdict()
    while checks:
        found.verdicts[name] = verdict
        enforce(found, device.index)
        with calibration.in_int8(kind.int8, device):
            engines = {check: calibration.engine_for(name, check.dtype, device) for check in checks}
            checks = [check for check in checks if engines[check]]  # without an int8 engine, the exact kind serves
            failures = ((check, problem) for check in checks if (problem := _problem(name, check, device)))
            check, problem = next(failures, (None, None))
        if check is None:
            return
        how, engine = f"{check.name}: {problem}", engines[check]
        if kind.uses_engines and engine in calibration.DROPPABLE:
            verdict = Verdict(dropped={**verdict.dropped, engine: how})
        else:
            found.verdicts[name] = dataclasses.replace(verdict, fault=how)
            return enforce(found, device.index)


def _problem(kind: str, check: _Check, device: torch.device) -> str | None:
    try:
        return _compare(kind, check, device)
    except vk_runtime.DeviceLost:
        vk.reset()
        return "the device was lost"
    except MemoryError:
        raise  # says nothing about the kernel, so it must not be remembered
    except Exception as error:
        return str(error).partition("\n")[0] or type(error).__name__


def _compile_together(found: Findings, checks: dict[str, list[_Check]], device: torch.device) -> None:
    """Launches them all before reading any, so that their kernels compile in parallel while the CPU answers."""
    try:
        inputs = {check: [each.to(device) for each in check.inputs] for check in itertools.chain(*checks.values())}
        results = []  # kept, or the runtime could skip the work
        for name in checks:
            with calibration.in_int8(KINDS[name].int8, device):
                results += [check.function(*inputs[check]) for check in checks[name]]
        _answers = [check.expected for check in inputs]
        vk.synchronize(device)
    except Exception:  # the fault shows again in its own trial, and must not be blamed on the first
        vk.reset()
        enforce(found, device.index)


def _timed(found: dict[str, Verdict], device: torch.device) -> dict[str, Verdict]:
    """An idle GPU runs at a fraction of its clock, so it is loaded first, and timed before the CPU lets it rest."""

    found = {kind: verdict for kind, verdict in found.items() if not KINDS[kind].int8}

    def call(kind: str, dtype: torch.dtype, on: torch.device | str) -> Callable[[], torch.Tensor]:
        trial = KINDS[kind].typical
        return functools.partial(trial.function, *(tensor.to(on) for tensor in trial.inputs(dtype)))

    calls = {kind: call(kind, torch.float16, device) for kind, verdict in found.items() if not verdict.fault}
    wait = functools.partial(vk.synchronize, device)
    if "linear" in calls and vk.get_device_properties(device).kind != "cpu":
        until = time.monotonic() + WARM_UP_SECONDS
        while time.monotonic() < until:
            _seconds(calls["linear"], wait)
    on_gpu = {kind: _seconds(each, wait) for kind, each in calls.items()}
    on_cpu = {kind: _seconds(call(kind, torch.float32, "cpu"), None) for kind in found}
    return {
        kind: dataclasses.replace(verdict, gpu_seconds=on_gpu.get(kind), cpu_seconds=on_cpu[kind])
        for kind, verdict in found.items()
    }


def _compare(kind: str, check: _Check, device: torch.device) -> str | None:
    expected = check.expected
    vk_runtime.statistics.take()
    result = check.function(*(tensor.to(device) for tensor in check.inputs)).cpu().float()
    if not vk_runtime.statistics.take()["gpu"].get(kind):
        return "the GPU did not run it"
    tolerance = check.tolerance * expected.nan_to_num(posinf=0, neginf=0).abs().max().item()
    wrong = (~torch.isclose(result, expected, rtol=0, atol=tolerance)).sum().item()
    return f"{wrong} of {result.numel()} values are wrong" if wrong else None


def _seconds(call: Callable[[], torch.Tensor], wait: Callable[[], None] | None) -> float:
    """The time of one call, in a series long enough to hide the wait at its end."""

    def series(count: int) -> float:
        start = time.perf_counter()
        _results = [call() for _ in range(count)]  # kept, or the runtime could skip the work
        if wait:
            wait()
        return time.perf_counter() - start

    series(1)
    count = 1
    while (elapsed := series(count)) < 0.02 and count < 16:
        count *= 4
    return elapsed / count
