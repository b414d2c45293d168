"""Times ComfyUI's own sampler and VAE, patched or stock: `python -m benchmarks.comfy_side vk|cuda|cpu [FLAG...]`."""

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

from benchmarks import formats, protocol, seeded
from benchmarks.protocol import Job, Record
from benchmarks.workloads import Workload

Run = Callable[[int, Callable[..., None]], torch.Tensor]  # (steps, called after each) -> the result


def _sampler(workload: Workload) -> tuple[Any, torch.dtype, Run]:
    import comfy.sample

    if workload.weights:
        model = formats.diffusion_model(workload.architecture, workload.weights, workload.tiny)
    else:
        model = seeded.diffusion_model(workload.architecture, workload.tiny)
    latent_format = model.get_model_object("latent_format")
    latent = torch.zeros(_latent_shape(workload, latent_format.latent_channels, latent_format.latent_dimensions))
    noise = comfy.sample.prepare_noise(latent, 1)
    prompts = [seeded.conditioning(workload.architecture, workload.tokens, workload.tiny, seed) for seed in (1, 2)]

    def run(steps: int, after_step: Callable[..., None]) -> torch.Tensor:
        settings = (steps, workload.cfg, "euler", "simple")
        return comfy.sample.sample(model, noise, *settings, *prompts, latent, callback=after_step, disable_pbar=True)

    return model, model.model_dtype(), run


def _decoder(workload: Workload) -> tuple[Any, torch.dtype, Run]:
    import comfy.sd

    vae = comfy.sd.VAE(seeded.vae_weights(workload.architecture, workload.tiny))
    shape = _latent_shape(workload, vae.latent_channels, vae.latent_dim)
    latent = torch.randn(shape, generator=torch.Generator().manual_seed(1))

    def run(steps: int, after_step: Callable[..., None]) -> torch.Tensor:
        for _ in range(steps):
            picture = vae.decode(latent)
            after_step()
        return picture - 0.5  # or the mean would flatter the comparison

    return vae.patcher, vae.vae_dtype, run


def _latent_shape(workload: Workload, channels: int, dimensions: int) -> tuple[int, ...]:
    frames = [(workload.frames + 3) // 4] if dimensions == 3 else []
    return (workload.batch, channels, *frames, workload.height // 8, workload.width // 8)


@torch.inference_mode()
def time_one(workload: Workload, job: Job) -> Record:
    import comfy.model_management as management

    gc.collect()  # the last workload's model
    management.cleanup_models()
    management.soft_empty_cache()
    device = management.get_torch_device()
    backend: Any = torch.get_device_module(device)
    patcher, dtype, run = (_decoder if workload.decode else _sampler)(workload)
    marks = []

    def mark(*_: Any) -> None:
        management.synchronize()
        marks.append(time.perf_counter() * 1000)

    if device.type != "cpu":
        backend.reset_peak_memory_stats()
    mark()
    management.load_models_gpu([patcher])
    mark()
    _take_calls(device)
    result = run(1 + workload.steps, mark)
    load, first, *times = (end - start for start, end in itertools.pairwise(marks))

    record = Record(workload.label, times=times, first=first, load=load, calls=_take_calls(device))
    record.device, record.dtype = management.get_torch_device_name(device), str(dtype).removeprefix("torch.")
    record.weight_bytes = patcher.model_size()
    record.peak_vram = None if device.type == "cpu" else backend.max_memory_allocated()
    record.output = str(workload.output(Path(job.folder), job.side))
    np.save(record.output, result.float().cpu().numpy())
    if job.profile and device.type == "vk":
        import vk_runtime

        with vk_runtime.profile() as profile:
            run(1, mark)
        record.profile = [list(row) for row in profile.rows]
        print(f"\n{job.side}, {workload.label}, one step:\n{profile.table()}", flush=True)
    return record


def _take_calls(device: torch.device) -> dict[str, Any] | None:
    return sys.modules["vk_runtime"].statistics.take() if device.type == "vk" else None


def import_comfyui(device: str, flags: list[str]) -> None:
    """Patched for `vk`, and stock for any other device."""
    if device == "vk":
        from comfyui_vulkan.launcher import prepare
        from comfyui_vulkan.session import Session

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
