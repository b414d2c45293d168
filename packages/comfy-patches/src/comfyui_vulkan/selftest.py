"""Checks each kind of kernel against the CPU on the user's own driver, and times it."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

import qlinear_op
import vk_runtime
from comfyui_vulkan import trials
from comfyui_vulkan.trials import KINDS, Kind, Trial
from comfyui_vulkan.vulkan import vk
from vk_runtime.backend import devices
from vk_runtime.driver import cache
from vk_runtime.kernels.core import tuned

# Of the largest element. Two roundings of the result's type, which a miscompiled kernel misses by far.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
WARM_UP_SECONDS = 1.5


@dataclass(frozen=True)
class Verdict:
    """How one kind of kernel fared."""

    matrix_fault: str | None = None  # why its matrix kernels are off
    fault: str | None = None  # why it runs on the CPU
    gpu_seconds: float | None = None
    cpu_seconds: float | None = None

    def __str__(self) -> str:
        if self.fault:
            return f"FAILED, runs on the CPU ({self.fault})"
        text = (
            f"matrix kernel FAILED, runs on the portable one ({self.matrix_fault})" if self.matrix_fault else "passed"
        )
        if self.gpu_seconds and self.cpu_seconds:
            text += f", {self.cpu_seconds / self.gpu_seconds:.2f}x the CPU's speed"
        return text


def enforce(found: Mapping[str, Verdict], index: int) -> None:
    """Switches off, on `vk:index`, what failed."""
    for kind, verdict in found.items():
        if verdict.matrix_fault:
            vk.disable(kind, verdict.matrix_fault, matrix_only=True, device=index)
        if verdict.fault:
            vk.disable(kind, f"switched off ({verdict.fault})", device=index)


def verdicts(index: int, *, fresh: bool, timed: bool) -> dict[str, Verdict]:
    """Tests `vk:index`, or recalls the last timed results unless `fresh`. What failed is switched off."""
    entry = _cache_entry(index)
    if not fresh and (stored := cache.read(entry)):
        found = {name: Verdict(**fields) for name, fields in json.loads(stored).items()}
    else:
        found = {}
        for name, kind in KINDS.items():
            found[name] = _examine(name, kind, torch.device("vk", index), found)
        if timed:
            found = _timed(found, torch.device("vk", index))
        vk_runtime.statistics.take()
        vk.empty_cache()
        if timed:
            cache.write(entry, json.dumps(found, default=dataclasses.asdict).encode())
    enforce(found, index)
    return found


def _examine(name: str, kind: Kind, device: torch.device, earlier: dict[str, Verdict]) -> Verdict:
    adapter = vk.get_device_properties(device)
    verdict = Verdict()
    checks = [*kind.edges, kind.typical, *kind.variants]
    if adapter.kind == "cpu":  # a software driver would take a minute over them all
        checks = list(kind.edges)

    def first_fault() -> str | None:
        _compile_together(checks, device)
        for trial in checks:
            for dtype in trial.dtypes:
                try:
                    problem = _compare(name, trial, dtype, device)
                except vk_runtime.DeviceLost:
                    problem = "the device was lost"
                    vk.reset()
                    enforce({**earlier, name: verdict}, device.index)
                except MemoryError:
                    raise  # says nothing about the kernel, so it must not be remembered
                except Exception as error:
                    problem = str(error).partition("\n")[0] or type(error).__name__
                if problem:
                    return f"{trial.name} in {str(dtype).removeprefix('torch.')}: {problem}"
        return None

    fault = first_fault()
    if fault and kind.uses_matrix_units and adapter.tier == "matrix":
        verdict = Verdict(matrix_fault=fault)
        enforce({name: verdict}, device.index)
        fault = first_fault()
    verdict = dataclasses.replace(verdict, fault=fault)
    enforce({name: verdict}, device.index)
    return verdict


def _compile_together(checks: list[Trial], device: torch.device) -> None:
    """Launches them all before reading any, so that their kernels compile in parallel. A fault shows again later."""
    with contextlib.suppress(Exception):
        calls = [
            (trial, [each.to(device) for each in trial.inputs(dtype)]) for trial in checks for dtype in trial.dtypes
        ]
        _results = [trial.function(*inputs) for trial, inputs in calls]  # kept, or the runtime could skip the work
        vk.synchronize(device)


def _timed(found: dict[str, Verdict], device: torch.device) -> dict[str, Verdict]:
    """An idle GPU runs at a fraction of its clock, so it is loaded first, and timed before the CPU lets it rest."""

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


def _compare(kind: str, trial: Trial, dtype: torch.dtype, device: torch.device) -> str | None:
    inputs = trial.inputs(dtype)
    expected = trial.function(*(tensor.float() for tensor in inputs)).float()
    vk_runtime.statistics.take()
    result = trial.function(*(tensor.to(device) for tensor in inputs)).cpu().float()
    if not vk_runtime.statistics.take()["gpu"].get(kind):
        return "the GPU did not run it"
    tolerance = TOLERANCE[dtype] * expected.nan_to_num(posinf=0, neginf=0).abs().max().item()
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


def _cache_entry(index: int) -> str:
    """Any change to the device, its driver, its tuning, PyTorch, a kernel or a trial gives another name."""
    facts = dataclasses.asdict(vk.get_device_properties(index))
    facts |= {"total_memory": None, "torch": torch.__version__, "tuned": tuned.recall(devices.gpu(index))}
    key = hashlib.sha256(json.dumps(facts, default=sorted).encode())
    files = (path for package in (vk_runtime, qlinear_op) for path in Path(package.__path__[0]).rglob("*"))
    sources = sorted(path for path in files if path.suffix in (".py", ".comp", ".glsl"))
    for source in (*sources, Path(__file__), Path(trials.__file__)):
        key.update(source.read_bytes())
    return f"self-tests/{key.hexdigest()[:32]}"
