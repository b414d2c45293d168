"""Rope and adaptive norms as one kernel each."""

from types import ModuleType

from comfyui_vulkan.patching import Editor


def add_backend(quant_ops: ModuleType, edit: Editor) -> None:
    for backend in ("cuda", "triton"):  # even where they would work
        quant_ops.ck.registry.disable(backend)

    from comfyui_vulkan import kitchen  # fails if comfy-kitchen has changed

    kitchen.register()
