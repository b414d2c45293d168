"""The patches of `comfyui_vulkan.lowbit`."""

from comfyui_vulkan.lowbit.adapters import hook_on_the_side, patch_on_the_side
from comfyui_vulkan.lowbit.dispatch import dispatch_packed
from comfyui_vulkan.lowbit.gguf_nodes import add_loaders
from comfyui_vulkan.lowbit.layers import keep_fp8, look_up_rows, multiply_by_vocabulary, multiply_packed

__all__ = [
    "add_loaders",
    "dispatch_packed",
    "hook_on_the_side",
    "keep_fp8",
    "look_up_rows",
    "multiply_by_vocabulary",
    "multiply_packed",
    "patch_on_the_side",
]
