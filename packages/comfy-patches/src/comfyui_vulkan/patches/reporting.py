"""The start-up banner, and one log line for each prompt."""

import json
import time
from types import ModuleType
from typing import Any

import torch

import vk_runtime
from comfyui_vulkan import results
from comfyui_vulkan.log import log
from comfyui_vulkan.patches.weights import return_freed_ram
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.selection import distrust
from comfyui_vulkan.session import Session

_OUTCOMES = {"execution_interrupted": "cancelled", "execution_error": "failed"}


def show_banner(management: ModuleType, edit: Editor) -> None:
    selection = edit.session.selection
    if not selection.gpus:
        (log.info if edit.session.mode == "off" else log.warning)("running on the CPU: %s", selection.why_cpu)
        return
    for gpu in selection.gpus:
        for line in gpu.summary():
            (log.warning if "FAILED" in line else log.info)("%s", line)
    if doubt := distrust([gpu.adapter for gpu in selection.gpus]):
        log.warning("%s", doubt)

    device = management.get_torch_device()
    dtypes = (
        management.unet_dtype(device),
        management.vae_dtype(device, [torch.bfloat16, torch.float32]),
        management.text_encoder_dtype(device),
    )
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    log.info("weights of an SD checkpoint: diffusion model %s, VAE %s, text encoder %s", *names)


def report_aside(session: Session) -> None:
    """One line for all the patches that have stood aside since the last such line."""
    for guard in list(session.guards):
        guard.holds()
    if news := [name for name in session.aside if name not in session.reported]:
        session.reported.update(news)
        reasons = "; ".join(f"{name.partition(':')[2]} ({session.aside[name]})" for name in news)
        log.warning("These speed-ups and extras stood aside, and ComfyUI's own code runs instead: %s.", reasons)


def log_each_prompt(execution: ModuleType, edit: Editor) -> None:
    session = edit.session

    @edit.wrap(execution.PromptExecutor, "execute_async")
    async def execute_prompt(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if results.is_idle(self):
            _take_statistics()
            session.recomputed.clear()
            session.not_replayed.clear()
            session.node_seconds.clear()
            session.on_cpu = None
        start = time.perf_counter()
        returned = await original(self, *args, **kwargs)
        report_aside(session)
        calls = {**_take_statistics(), "recomputed": dict(session.recomputed)}
        calls["not_replayed"] = dict(session.not_replayed)
        return_freed_ram()
        log.info("calls in this prompt: %s", json.dumps(calls))
        events = (message[0] for message in getattr(returned or self, "status_messages", ()))
        session.last_prompt = calls | {
            "seconds": time.perf_counter() - start,
            "nodes": dict(session.node_seconds),
            "outcome": next((_OUTCOMES[event] for event in events if event in _OUTCOMES), "finished"),
            "on_cpu": session.on_cpu,
        }
        return returned

    with edit.optional():
        edit.expect(execution.DynamicPrompt, "get_node")

        @edit.wrap(execution, "execute")
        async def execute_node(
            original: Any, server: Any, dynprompt: Any, caches: Any, current_item: str, *args: Any, **kwargs: Any
        ) -> Any:
            start = time.perf_counter()
            try:
                return await original(server, dynprompt, caches, current_item, *args, **kwargs)
            finally:
                node = f"{dynprompt.get_node(current_item)['class_type']} #{current_item}"
                session.node_seconds[node] += time.perf_counter() - start


def _take_statistics() -> dict[str, Any]:
    """This sends off what a cancelled prompt left queued. If that fails, ComfyUI's worker thread must not end."""
    try:
        return vk_runtime.statistics.take()
    except vk_runtime.VulkanError:
        return vk_runtime.statistics.take()  # the queue is empty now
