"""Presents `vk` to ComfyUI's model manager as a GPU like any other.

Each replacement defers to the original for other devices, and while ComfyUI is in CPU mode, to which a lost device
can send it back.
"""

from types import ModuleType
from typing import Any

import torch

from comfyui_vulkan.patching import Editor
from comfyui_vulkan.vulkan import vk

MEBIBYTE = 1 << 20


def is_vulkan(management: ModuleType, device: Any) -> bool:
    """Whether `device` is ours. As everywhere in ComfyUI, None means the default device."""
    return getattr(device or management.get_torch_device(), "type", None) == "vk"


def gpu_state(management: ModuleType) -> dict[str, Any]:
    """The globals that ComfyUI would have set for a GPU, given its flags."""
    args, states = management.args, management.VRAMState
    vram_state = states.NORMAL_VRAM
    if args.lowvram:
        vram_state = states.LOW_VRAM
    elif args.novram:
        vram_state = states.NO_VRAM
    elif args.highvram or args.gpu_only:
        vram_state = states.HIGH_VRAM
    return {"cpu_state": management.CPUState.GPU, "vram_state": vram_state}


def use_vulkan(management: ModuleType, edit: Editor) -> None:
    edit.expect(management, "args", "VRAMState", "CPUState", "cpu_mode")
    edit.set(management.args, cpu=False)
    edit.set(management, **gpu_state(management), xpu_available=False)
    # ComfyUI takes the vendor from the PyTorch build, and would call into CUDA or ROCm.
    edit.set(management, is_nvidia=lambda: False, is_amd=lambda: False)

    @edit.wrap(management)
    def get_torch_device(original: Any) -> torch.device:
        return torch.device("cpu") if management.cpu_mode() else torch.device("vk", 0)

    @edit.wrap(management)
    def get_torch_device_name(original: Any, device: Any) -> str:
        return f"{device} {vk.get_device_name(device)}" if is_vulkan(management, device) else original(device)

    @edit.wrap(management)
    def synchronize(original: Any) -> None:
        if not management.cpu_mode():
            vk.synchronize()

    @edit.wrap(management)
    def soft_empty_cache(original: Any, force: bool = False) -> None:
        if not management.cpu_mode():
            vk.empty_cache()


def list_all_gpus(management: ModuleType, edit: Editor) -> None:
    """Fills the device selectors and the multi-GPU nodes."""

    @edit.wrap(management)
    def get_all_torch_devices(original: Any, exclude_current: bool = False) -> list[torch.device]:
        if management.cpu_mode():
            return original(exclude_current)
        return [torch.device("vk", index) for index in range(1 if exclude_current else 0, vk.device_count())]


def report_memory(management: ModuleType, edit: Editor) -> None:
    # With a ratio above 0, weights take room that activations need, and those would spill to host memory.
    edit.set(management, total_vram=vk.mem_get_info()[1] / MEBIBYTE, MIN_WEIGHT_MEMORY_RATIO=0.0)

    @edit.wrap(management)
    def get_total_memory(original: Any, dev: Any = None, torch_total_too: bool = False) -> Any:
        if not is_vulkan(management, dev):
            return original(dev, torch_total_too)
        total = vk.mem_get_info(dev)[1]
        return (total, vk.memory_reserved(dev)) if torch_total_too else total

    @edit.wrap(management)
    def get_free_memory(original: Any, dev: Any = None, torch_free_too: bool = False) -> Any:
        if not is_vulkan(management, dev):
            return original(dev, torch_free_too)
        cached = vk.memory_reserved(dev) - vk.memory_allocated(dev)
        free = vk.mem_get_info(dev)[0] + cached
        return (free, cached) if torch_free_too else free


def use_fused_attention(management: ModuleType, edit: Editor) -> None:
    """Our scaled_dot_product_attention needs memory linear in the sequence, which ComfyUI's estimates must know."""
    args = management.args
    fused = not (args.use_split_cross_attention or args.use_quad_cross_attention)
    edit.set(management, ENABLE_PYTORCH_ATTENTION=fused, XFORMERS_IS_AVAILABLE=False)

    @edit.wrap(management)
    def pytorch_attention_flash_attention(original: Any) -> bool:
        return fused
