"""Rope and adaptive norms as one kernel each."""

from types import ModuleType

from comfyui_vulkan.patching import Editor, Misfit


def add_backend(quant_ops: ModuleType, edit: Editor) -> None:
    edit.expect(quant_ops, "ck")
    try:
        from comfyui_vulkan.kitchen import backend
    except ImportError as error:
        raise Misfit(f"its comfy-kitchen differs: {error}") from None
    backend.register()
