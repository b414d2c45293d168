"""Keeps CUDA out of the process, even where it works, and gives code written for CUDA a soft landing."""

from types import ModuleType
from typing import Any, NoReturn

import torch

from comfyui_vulkan.patching import Editor


def redirect_calls(management: ModuleType, edit: Editor) -> None:
    """Housekeeping calls reach our device. Anything that would start CUDA explains itself."""

    def synchronize(device: Any = None) -> None:
        management.synchronize()

    edit.set(
        torch.cuda,
        is_available=lambda: False,
        device_count=lambda: 0,
        synchronize=synchronize,
        empty_cache=lambda: management.soft_empty_cache(),
        ipc_collect=lambda: None,
        reset_peak_memory_stats=lambda device=None: None,
        _lazy_init=_refuse,  # PyTorch calls it before the first use of any CUDA device
    )


def _refuse() -> NoReturn:
    raise RuntimeError(
        'This node asks for the device "cuda", but ComfyUI is running on Vulkan, where the GPU is called "vk". '
        "The node should take its device from comfy.model_management.get_torch_device(). "
        "If it has a device setting, choose the default or the CPU; if it brings CUDA kernels, it cannot run here."
    )
