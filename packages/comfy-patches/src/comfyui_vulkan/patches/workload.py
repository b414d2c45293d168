"""Work that is too much: Cancel stops it in mid-kernel, and what no memory can hold is refused."""

import functools
import gc
import sys
import traceback
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

import psutil
import torch

import vk_runtime
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.results import release_frames
from comfyui_vulkan.vulkan import vk

GIBIBYTE = 1 << 30
OVERESTIMATE = 2  # ComfyUI's figure for a step is generous, so only this many times the memory is surely too much


def cancel_within_a_step(execution: ModuleType, edit: Editor) -> None:
    """ComfyUI looks for Cancel when it calls a layer, which is long before the GPU computes it."""
    management = execution.comfy.model_management
    edit.expect(management, "processing_interrupted", "throw_exception_if_processing_interrupted")
    cancelled = management.InterruptProcessingException

    def poll() -> None:
        if management.processing_interrupted() and not _is_moving_weights():
            management.throw_exception_if_processing_interrupted()

    def stop() -> NoReturn:
        raise cancelled

    @edit.wrap(execution)
    async def execute(original: Any, *args: Any, **kwargs: Any) -> Any:
        with vk_runtime.interruptible(poll):
            outcome = await original(*args, **kwargs)
        for error in (part for part in outcome if isinstance(part, cancelled)):
            release_frames(error)
            gc.collect()
            # An interrupted queue drops the work that no tensor needs any more.
            with suppress(cancelled, vk_runtime.VulkanError), vk_runtime.interruptible(stop):
                vk.synchronize()
        return outcome


def _is_moving_weights() -> bool:
    """ComfyUI does not expect Cancel there, and would lose count of which weights have a LoRA in them."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "comfy.model_patcher" for frame, _ in frames)


@functools.cache
def _ram() -> int:
    return int(psutil.virtual_memory().total)


def refuse_hopeless_steps(model_base: ModuleType, edit: Editor) -> None:
    """Judges each call of the network, as nodes that sample in tiles or windows never pass it their whole latent."""
    if not model_base.comfy.model_management.pytorch_attention_flash_attention():
        return  # ComfyUI's figure for its other kinds of attention is many times what they need

    @edit.wrap(model_base.BaseModel)
    def apply_model(original: Any, self: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        needed, ram, vram = 0, _ram(), 0
        with suppress(Exception):  # without an estimate the step is tried
            needed = self.memory_required(list(x.shape)) / OVERESTIMATE
        if needed > ram and x.device.type == "vk" and vk.get_device_properties(x.device).kind == "discrete":
            vram = vk.mem_get_info(x.device)[1]
        if needed > ram + vram:
            raise MemoryError(
                f"A batch of {len(x)} at this size needs over {needed / GIBIBYTE:.0f} GiB for one step, and VRAM and "
                f"RAM together hold {(ram + vram) / GIBIBYTE:.0f} GiB. Lower the batch size, resolution or length."
            )
        return original(self, x, *args, **kwargs)
