"""Keeps CUDA out of the process, even where it works. To custom nodes, our GPU answers to its name instead."""

import functools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from comfyui_vulkan.patching import Editor

SWITCH = "COMFYUI_VULKAN_CUDA_ALIAS"


def _is_aliased() -> bool:
    if (value := os.environ.get(SWITCH, "").strip().lower()) not in ("", "on", "off"):
        raise SystemExit(f"{SWITCH} must be on or off, not {value!r}.")
    return value != "off"


def hide_triton(cli_args: ModuleType, edit: Editor) -> None:
    """PyTorch's wheels for CUDA bring it, and a node that finds both it and "cuda" would choose its kernels."""
    if edit.session.mode != "off" and _is_aliased():
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


def redirect_calls(management: ModuleType, edit: Editor) -> None:
    """Housekeeping calls reach our device. Anything that would start CUDA explains itself."""
    import torch  # not before ComfyUI has read its flags

    import vk_runtime
    from comfyui_vulkan.patches.device import on_cpu

    def synchronize(device: Any = None) -> None:
        management.synchronize()

    edit.set(
        torch.cuda,
        is_available=lambda: False,
        device_count=lambda: 0,
        synchronize=synchronize,
        empty_cache=lambda: management.soft_empty_cache(),
        ipc_collect=lambda: None,
        _lazy_init=_refuse,  # PyTorch calls it before the first use of any CUDA device
    )

    @edit.wrap(torch.amp.GradScaler, "__init__")
    def scale_gradients(original: Any, self: Any, device: str, *args: Any, **kwargs: Any) -> None:
        """Train LoRA asks for CUDA's, which would switch itself off and let fp16 gradients underflow."""
        original(self, "vk" if device == "cuda" and not on_cpu(management) else device, *args, **kwargs)

    # The alias adds to the cost of every `.to()`, so it is made only where there is a node to use it.
    if _is_aliased() and (packs := _node_packs()):

        @functools.cache
        def is_in_a_pack(file: str) -> bool:
            return not packs.isdisjoint((Path(file), *Path(file).parents))

        vk_runtime.alias_cuda(lambda frame: is_in_a_pack(frame.f_code.co_filename) and not on_cpu(management))
    else:
        edit.set(torch.cuda, reset_peak_memory_stats=lambda device=None: None)


def _node_packs() -> set[Path]:
    """A pack may be a link, and may put either of its paths on sys.path."""
    import folder_paths

    found = [pack for folder in folder_paths.get_folder_paths("custom_nodes") for pack in Path(folder).glob("*")]
    return {*found, *(pack.resolve() for pack in found)}


def _refuse() -> NoReturn:
    advice = "If the node has a setting for its attention or its back end, choose PyTorch's."
    if not _is_aliased():
        advice = f'If it only calls the GPU "cuda", start ComfyUI without {SWITCH}=off.'
    raise RuntimeError(
        'This node asks for the device "cuda", but ComfyUI is running on Vulkan, where the GPU is called "vk". '
        f"If it brings CUDA kernels, it cannot run here. {advice}"
    )
