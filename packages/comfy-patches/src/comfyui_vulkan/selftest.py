"""Checks each kind of kernel against the CPU on the user's own driver, and times it."""

import dataclasses
import functools
import hashlib
import itertools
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


class _Check:
    """A trial in one dtype."""

    def __init__(self, trial: Trial, dtype: torch.dtype) -> None:
        self.name = f"{trial.name} in {str(dtype).removeprefix('torch.')}"
        self.function, self.inputs, self.tolerance = trial.function, trial.inputs(dtype), TOLERANCE[dtype]

    @functools.cached_property
    def expected(self) -> torch.Tensor:
        return self.function(*(tensor.float() for tensor in self.inputs)).float()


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
        found, device = {}, torch.device("vk", index)
        checks = {name: _checks(kind, device) for name, kind in KINDS.items()}
        _compile_together(list(itertools.chain(*checks.values())), device)
        for name in KINDS:
            found[name] = _examine(name, checks[name], device, found)
        if timed:
            found = _timed(found, device)
        vk_runtime.statistics.take()
        vk.empty_cache()
        if timed:
            cache.write(entry, json.dumps(found, default=dataclasses.asdict).encode())
    enforce(found, index)
    return found


def _checks(kind: Kind, device: torch.device) -> list[_Check]:
    software = vk.get_device_properties(device).kind == "cpu"  # which would take a minute over them all
    chosen = kind.edges if software else [*kind.edges, kind.typical, *kind.variants]
    return [_Check(trial, dtype) for trial in chosen for dtype in trial.dtypes]


def _examine(name: str, checks: list[_Check], device: torch.device, earlier: dict[str, Verdict]) -> Verdict:
    verdict = Verdict()

    def first_fault() -> str | None:
        for check in checks:
            try:
                problem = _compare(name, check, device)
            except vk_runtime.DeviceLost:
                problem = "the device was lost"
                vk.reset()
                enforce({**earlier, name: verdict}, device.index)
            except MemoryError:
                raise  # says nothing about the kernel, so it must not be remembered
            except Exception as error:
                problem = str(error).partition("\n")[0] or type(error).__name__
            if problem:
                return f"{check.name}: {problem}"
        return None

    fault = first_fault()
    if fault and KINDS[name].uses_matrix_units and vk.get_device_properties(device).tier == "matrix":
        verdict = Verdict(matrix_fault=fault)
        enforce({name: verdict}, device.index)
        fault = first_fault()
    verdict = dataclasses.replace(verdict, fault=fault)
    enforce({name: verdict}, device.index)
    return verdict


def _compile_together(checks: list[_Check], device: torch.device) -> None:
    """Launches them all before reading any, so that their kernels compile in parallel while the CPU answers."""
    try:
        calls = [(check.function, [each.to(device) for each in check.inputs]) for check in checks]
        _results = [function(*inputs) for function, inputs in calls]  # kept, or the runtime could skip the work
        _answers = [check.expected for check in checks]
        vk.synchronize(device)
    except Exception:  # the fault shows again in its own trial, and must not be blamed on the first
        vk.reset()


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
