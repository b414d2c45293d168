"""Looks at what node packs have replaced while they were imported."""

from pathlib import Path
from types import ModuleType
from typing import Any

from comfyui_vulkan.log import log
from comfyui_vulkan.patches.reporting import report_aside
from comfyui_vulkan.patching import Editor

_CHOOSERS = ("get_torch_device", "text_encoder_device", "vae_device")


def keep_gpu(nodes: ModuleType, edit: Editor) -> None:
    """A pack that chooses devices itself knows only other vendors' GPUs, and would choose the CPU."""
    management = nodes.comfy.model_management

    with edit.optional():

        @edit.wrap(nodes)
        async def init_extra_nodes(original: Any, *args: Any, **kwargs: Any) -> Any:
            failed = await original(*args, **kwargs)
            report_aside(edit.session)
            return failed

    @edit.wrap(nodes)
    async def load_custom_node(original: Any, module_path: str, *args: Any, **kwargs: Any) -> Any:
        on_gpu = [name for name in _CHOOSERS if _chooses_gpu(management, name)]
        before = vars(management).copy()
        try:
            return await original(module_path, *args, **kwargs)
        finally:
            restored = []
            for name in ("cpu_state", *on_gpu) if on_gpu else ():
                replaced = getattr(management, name, None) is not before[name]
                if replaced and not _chooses_gpu(management, name):
                    setattr(management, name, before[name])
                    restored.append(name)
            if restored:
                log.warning(
                    "The node pack %s replaced ComfyUI's %s, which would have taken work off the GPU. "
                    "That was undone, so the pack's own choice of devices has no effect.",
                    Path(module_path).name,
                    " and ".join(restored),
                )


def _chooses_gpu(management: ModuleType, name: str) -> bool:
    try:
        return bool(getattr(management, name)().type == "vk")
    except Exception:  # a pack's function, which may call into CUDA
        return False
