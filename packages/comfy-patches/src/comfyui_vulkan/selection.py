"""Decides between the GPU and the CPU, and says why."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import vk_runtime
from comfyui_vulkan import selftest
from comfyui_vulkan.log import PREFIX
from comfyui_vulkan.selftest import Findings, Verdict
from comfyui_vulkan.session import Mode
from comfyui_vulkan.trials import KINDS
from comfyui_vulkan.vulkan import vk
from vk_runtime import calibration

GIBIBYTE = 1 << 30
RENDER_NODES = Path("/dev/dri")
CONTAINER_MARKS = (Path("/.dockerenv"), Path("/run/.containerenv"))


@dataclass(frozen=True)
class Gpu:
    """A device that has been through its self-tests."""

    index: int
    adapter: vk_runtime.Adapter
    verdicts: dict[str, Verdict]
    ratings: dict[str, calibration.Rating] = field(default_factory=dict)

    @property
    def precisions(self) -> str:
        matrix_types = "fp16 and bf16" if self.adapter.bf16_matrix else "fp16"
        products = f"{matrix_types} on matrix cores" if self.adapter.tier == "matrix" else "no matrix cores"
        return f"fp32, fp16, bf16 and fp8 storage; {products}"

    @property
    def engines(self) -> dict[str, str]:
        """What multiplies each type of weight in a large layer, and how fast it was found to be."""

        def described(engine: str) -> str:
            speed = self.ratings.get(engine, calibration.Rating()).speed
            return f"{engine}, {speed / 1e12:.3g} {'TOP' if 'int8' in engine else 'TFLOP'}/s" if speed else engine

        return {weights: described(name) for weights, name in calibration.engines_by_weight(self.index).items()}

    @property
    def vram_source(self) -> str:
        if os.environ.get("VKRT_MEMORY_LIMIT"):
            return "VKRT_MEMORY_LIMIT"
        if self.adapter.has_memory_budget:
            return "the driver's live budget"
        return "the heap's size, so other programs' use is not seen"

    @property
    def speedup(self) -> float:
        """Over the CPU, on the kinds that take most of a model's time."""
        heavy = [self.verdicts[name] for name, kind in KINDS.items() if kind.uses_engines and not kind.int8]
        on_cpu = sum(verdict.cpu_seconds or 0 for verdict in heavy)
        return on_cpu / sum(verdict.gpu_seconds or verdict.cpu_seconds or 1 for verdict in heavy)

    def summary(self) -> list[str]:
        adapter = self.adapter
        free, total = vk.mem_get_info(self.index)
        return [
            f"device: vk:{self.index} {adapter.name} ({adapter.kind}), driver {adapter.driver} {adapter.driver_info}",
            *[f"would be faster: {adapter.faster_driver}"] * bool(adapter.faster_driver),
            f"tier: {adapter.tier}",
            f"precisions: {self.precisions}",
            f"VRAM: {free / GIBIBYTE:.2f} of {total / GIBIBYTE:.2f} GiB free, from {self.vram_source}",
            *(f"engine for {weights}: {engine}" for weights, engine in self.engines.items()),
            *(f"self-test, {name}: FAILED, unused ({each.fault})" for name, each in self.ratings.items() if each.fault),
            *(f"self-test, {name}: {verdict}" for name, verdict in self.verdicts.items()),
        ]


@dataclass(frozen=True)
class Selection:
    """The GPUs to use, or none and the reason."""

    gpus: Sequence[Gpu] = ()
    why_cpu: str | None = None

    def restrict(self) -> None:
        """Switches off what has failed. A reset of the device switches it on again."""
        for gpu in self.gpus:
            selftest.enforce(Findings(gpu.verdicts, gpu.ratings), gpu.index)

    def condemn(self, kind: str, **faults: Any) -> None:
        """Adds faults of a `Verdict` that showed only in use. They last until ComfyUI restarts."""
        for gpu in self.gpus:
            gpu.verdicts[kind] = replace(gpu.verdicts.get(kind, Verdict()), **faults)
        self.restrict()


def select(mode: Mode) -> Selection:
    if mode == "off":
        return Selection(why_cpu="Vulkan is switched off")
    try:
        adapters = open_adapters()
        if mode == "force":
            return Selection(examine(adapters, fresh=True, timed=False))
        if reason := distrust(adapters):
            return Selection(why_cpu=reason)
        gpus = examine(adapters, fresh=False, timed=True)
    except vk_runtime.VulkanError as error:
        if mode == "force" or os.environ.get("PYTORCH_VULKAN_DEVICE"):
            raise SystemExit(f"{PREFIX} {explain(error)}") from None
        return Selection(why_cpu=explain(error))
    reason = too_slow(gpus)
    return Selection(why_cpu=reason) if reason else Selection(gpus)


def open_adapters() -> list[vk_runtime.Adapter]:
    """The adapters behind vk:0, vk:1, ... Raises VulkanUnavailable if there is none."""
    return [vk.get_device_properties(index) for index in range(max(1, vk.device_count()))]


def examine(adapters: Sequence[vk_runtime.Adapter], *, fresh: bool, timed: bool) -> list[Gpu]:
    gpus = [Gpu(at, adapter, *selftest.examine(at, fresh=fresh, timed=timed)) for at, adapter in enumerate(adapters)]
    Selection(gpus).restrict()  # a test that lost one device has reset them all
    return gpus


def distrust(adapters: Sequence[vk_runtime.Adapter]) -> str | None:
    """Why `auto` leaves these adapters alone, however fast they are."""
    for adapter in adapters:
        if adapter.driver == "dzn":
            return (
                f"{adapter.name} is reached through Mesa's dzn, which is known to compute wrong results. "
                "Run ComfyUI outside WSL and Docker Desktop, on the card's own driver."
            )
        if adapter.kind == "cpu":
            return f"{adapter.name} is a software driver, not a GPU. {_why_no_gpu()}"
    return None


def too_slow(gpus: Sequence[Gpu]) -> str | None:
    gpu = gpus[0]
    if gpu.speedup > 1:
        return None
    return f"{gpu.adapter.name} has {gpu.speedup:.2f}x the CPU's speed. `--vulkan force` takes it all the same."


def explain(error: Exception) -> str:
    """The runtime's account of why it cannot start, and what it cannot know: a GPU that is there but closed to us."""
    return f"{error} {_closed_render_nodes() or ''}".strip()


def _why_no_gpu() -> str:
    for adapter in vk_runtime.adapters():
        if adapter.kind != "cpu" and adapter.missing:
            return f"{adapter.name} lacks {', '.join(adapter.missing)}. A newer driver may offer that."
        if adapter.kind != "cpu":
            return f"Set PYTORCH_VULKAN_DEVICE={adapter.index} to use {adapter.name}."
    if closed := _closed_render_nodes():
        return closed
    if any(mark.exists() for mark in CONTAINER_MARKS) and not any(RENDER_NODES.glob("renderD*")):
        return "No GPU reaches this container: start it with `--device /dev/dri`, or `--gpus all` for NVIDIA."
    return "Install your card's Vulkan driver (on Linux, Mesa for AMD and Intel)."


def _closed_render_nodes() -> str | None:
    for node in sorted(RENDER_NODES.glob("renderD*")):
        if not os.access(node, os.R_OK | os.W_OK):
            group = node.stat().st_gid
            return (
                f"You have no permission to open {node}: join its group (number {group}, usually `render`) "
                f"and log in again, or start the container with `--group-add {group}`."
            )
    return None
