"""Times ComfyUI's own models, patched or stock: `python -m benchmarks.comfy_side vk|cuda|cpu [FLAG...]`."""

import gc
import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import protocol
from benchmarks.protocol import Job, Record
from benchmarks.tasks import TASKS
from benchmarks.workloads import Workload
from testbed import seeded


@torch.inference_mode()
def time_one(workload: Workload, job: Job) -> Record:
    import comfy.model_management as management

    gc.collect()  # the last workload's model
    management.cleanup_models()
    management.soft_empty_cache()
    device = management.get_torch_device()
    backend: Any = torch.get_device_module(device)
    patchers, dtype, run = TASKS[workload.task](workload)
    marks = []

    def mark(*_: Any) -> None:
        management.synchronize()
        marks.append(time.perf_counter() * 1000)

    def timed(action: Callable[..., Any], *arguments: Any) -> tuple[Any, list[float]]:
        """Its result, and the times between its marks, the last of which is its end."""
        marks.clear()
        mark()
        result = action(*arguments)
        mark()
        return result, [end - start for start, end in itertools.pairwise(marks)]

    def first_step(sizes: Workload) -> float:
        return timed(run, sizes, 1, mark)[1][0]

    if device.type != "cpu":
        backend.reset_peak_memory_stats()
    _, (load,) = timed(management.load_models_gpu, patchers)
    first = first_step(workload)
    offloaded = [] if device.type == "cpu" else _offloaded(patchers)
    for weight in offloaded:  # seeded weights share memory, which the processor's cache would serve
        weight.data = weight.clone()
    protocol.warm_up(lambda steps: run(workload, steps, mark))
    _take_calls(device)
    result, (_, *times, _) = timed(run, workload, 1 + workload.steps, mark)

    record = Record(workload.label, times=times, first=first, load=load, calls=_take_calls(device))
    record.device, record.dtype = management.get_torch_device_name(device), str(dtype).removeprefix("torch.")
    record.weight_bytes = sum(patcher.model_size() for patcher in patchers)
    record.peak_vram = None if device.type == "cpu" else backend.max_memory_allocated()
    record.output = str(workload.output(Path(job.folder), job.side))
    grey = 0.5 if workload.task == "decode" else 0.0  # which would flatter the comparison
    np.save(record.output, result.float().cpu().numpy() - grey)
    if offloaded:
        record.offloaded_bytes = sum(weight.nbytes for weight in offloaded)
        record.transfer = min(timed(_upload, offloaded, device)[1][0] for _ in range(2))
    if job.profile and device.type == "vk":
        import vk_runtime

        with vk_runtime.profile() as profile:
            run(workload, 1, mark)
        record.profile = [list(row) for row in profile.rows]
        print(f"\n{job.side}, {workload.label}, one step:\n{profile.table()}", flush=True)
    if job.resize:
        record.resizing = first_step(workload.resized()) - first_step(workload.resized())
    return record


def _offloaded(patchers: list[Any]) -> list[torch.Tensor]:
    """The stored numbers of the weights that loading has left on the host."""
    weights = (weight for patcher in patchers for weight in patcher.model.parameters())
    return [getattr(weight, "_qdata", weight) for weight in weights if weight.is_cpu]


def _upload(weights: list[torch.Tensor], device: torch.device) -> None:
    for weight in weights:
        weight.to(device)


def _take_calls(device: torch.device) -> dict[str, Any] | None:
    return sys.modules["vk_runtime"].statistics.take() if device.type == "vk" else None


def import_comfyui(device: str, flags: list[str]) -> None:
    """Patched for `vk`, and stock for any other device."""
    if device == "vk":
        from comfyui_vulkan.launcher import prepare
        from comfyui_vulkan.replay.trust import vouch_for
        from comfyui_vulkan.session import Session

        vouch_for(Path(__file__).parent)  # or the callback that times each step would keep it from being replayed
        session = Session("force", Path(os.environ["COMFYUI_PATH"]))
        prepare(session, flags)
        if failed := [line for line in session.selection.gpus[0].summary() if "FAILED" in line]:
            sys.exit("\n".join(failed))  # what would be timed is the fallback
    else:
        seeded.import_stock_comfyui(*flags, *(["--cpu"] if device == "cpu" else []))


def main() -> None:
    import_comfyui(sys.argv[1], sys.argv[2:])
    import comfy.sample
    import comfy.sd  # noqa: F401

    protocol.work(time_one)


if __name__ == "__main__":
    main()
