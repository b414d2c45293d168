"""Presents `vk` to ComfyUI's model manager as a GPU like any other.

Each replacement defers to the original for other devices, and while ComfyUI is in CPU mode, to which a lost device
can send it back.
"""

import gc
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch

from comfyui_vulkan.patching import Editor
from comfyui_vulkan.vulkan import vk
from vk_runtime import VulkanError

MEBIBYTE = 1 << 20


def is_vulkan(management: ModuleType, device: Any) -> bool:
    """Whether `device` is ours. As everywhere in ComfyUI, None means the default device."""
    return getattr(device or management.get_torch_device(), "type", None) == "vk"


def on_cpu(management: ModuleType) -> bool:
    return bool(management.cpu_state == management.CPUState.CPU)


def cpu_state(management: ModuleType) -> dict[str, Any]:
    """The globals that ComfyUI sets under --cpu."""
    return {"cpu_state": management.CPUState.CPU, "vram_state": management.VRAMState.DISABLED}


def gpu_state(management: ModuleType) -> dict[str, Any]:
    """The globals that ComfyUI would have set for a GPU, given its flags."""
    by_flag = {"lowvram": "LOW_VRAM", "novram": "NO_VRAM", "highvram": "HIGH_VRAM", "gpu_only": "HIGH_VRAM"}
    state = next((state for flag, state in by_flag.items() if getattr(management.args, flag, False)), "NORMAL_VRAM")
    return {"cpu_state": management.CPUState.GPU, "vram_state": management.VRAMState[state]}


def use_vulkan(management: ModuleType, edit: Editor) -> None:
    """What is not optional here replaces code that would call into CUDA for a device that it does not know."""
    _choose_device(management, edit)
    _report_memory(management, edit)
    _allow_16_bits(management, edit)
    for convenience in (_name_device, _list_all_gpus, _keep_house, _evict_undisturbed, _use_fused_attention):
        with edit.optional():
            convenience(management, edit)


def _choose_device(management: ModuleType, edit: Editor) -> None:
    edit.set(management.args, cpu=False)
    edit.set(management, **gpu_state(management))
    # ComfyUI takes the vendor from the PyTorch build, and would call into CUDA, ROCm or oneAPI.
    edit.set(management, is_nvidia=lambda *_, **__: False, is_amd=lambda *_, **__: False)
    edit.set_present(management, xpu_available=False)

    @edit.wrap(management)
    def get_torch_device(original: Any) -> torch.device:
        return torch.device("cpu") if on_cpu(management) else torch.device("vk", 0)


def _report_memory(management: ModuleType, edit: Editor) -> None:
    # With a ratio above 0, weights take room that activations need, and those would spill to host memory.
    edit.set_present(management, total_vram=vk.mem_get_info()[1] / MEBIBYTE, MIN_WEIGHT_MEMORY_RATIO=0.0)

    @edit.wrap(management)
    def get_total_memory(original: Any, dev: Any, torch_total_too: bool) -> Any:
        if not is_vulkan(management, dev):
            return original(dev, torch_total_too)
        total = vk.mem_get_info(dev)[1]
        return (total, vk.memory_reserved(dev)) if torch_total_too else total

    @edit.wrap(management)
    def get_free_memory(original: Any, dev: Any, torch_free_too: bool) -> Any:
        if not is_vulkan(management, dev):
            return original(dev, torch_free_too)
        cached = vk.memory_reserved(dev) - vk.memory_allocated(dev)
        free = vk.mem_get_info(dev)[0] + cached
        return (free, cached) if torch_free_too else free


def _allow_16_bits(management: ModuleType, edit: Editor) -> None:
    """Every tier stores fp16 and bf16, so models get the types that a recent CUDA card would give them."""
    for name in ("should_use_fp16", "should_use_bf16"):

        @edit.wrap(management, name)
        def allow(original: Any, device: Any) -> bool:
            return is_vulkan(management, device) and not getattr(management.args, "force_fp32", False)


def _name_device(management: ModuleType, edit: Editor) -> None:
    @edit.wrap(management)
    def get_torch_device_name(original: Any, device: Any) -> str:
        return f"{device} {vk.get_device_name(device)}" if is_vulkan(management, device) else original(device)


def _list_all_gpus(management: ModuleType, edit: Editor) -> None:
    """Fills the device selectors and the multi-GPU nodes."""

    @edit.wrap(management)
    def get_all_torch_devices(original: Any, exclude_current: bool) -> list[torch.device]:
        if on_cpu(management):
            return original(exclude_current)
        return [torch.device("vk", index) for index in range(1 if exclude_current else 0, vk.device_count())]


def _keep_house(management: ModuleType, edit: Editor) -> None:
    """ComfyUI also tidies up between prompts, where an exception ends its worker thread. The next prompt recovers."""

    @edit.wrap(management)
    def synchronize(original: Any) -> None:
        if not on_cpu(management):
            vk.synchronize()

    @edit.wrap(management)
    def soft_empty_cache(original: Any) -> None:
        if not on_cpu(management):
            with suppress(VulkanError):
                vk.empty_cache()

    @edit.wrap(management)
    def unload_all_models(original: Any) -> None:
        with suppress(VulkanError):
            original()


def _evict_undisturbed(management: ModuleType, edit: Editor) -> None:
    """These hold indices into the list of loaded models, from which the garbage collector removes a model that dies."""
    for name in ("free_memory", "load_models_gpu"):

        @edit.wrap(management, name)
        def without_collecting(original: Any) -> Any:
            if not gc.isenabled():
                return original()
            gc.disable()
            try:
                return original()
            finally:
                gc.enable()


def _use_fused_attention(management: ModuleType, edit: Editor) -> None:
    """Our scaled_dot_product_attention needs memory linear in the sequence, which ComfyUI's estimates must know."""
    fused = not any(getattr(management.args, f"use_{kind}_cross_attention", False) for kind in ("split", "quad"))
    edit.set(management, ENABLE_PYTORCH_ATTENTION=fused)
    edit.set_present(management, XFORMERS_IS_AVAILABLE=False, pytorch_attention_flash_attention=lambda *_, **__: fused)
