"""The patches of `comfyui_vulkan.lowbit`. Without any one of them, weights are unpacked more often, and no more."""

from types import ModuleType

from comfyui_vulkan.lowbit import adapters, dispatch, layers, side_product
from comfyui_vulkan.lowbit.gguf_nodes import add_loaders
from comfyui_vulkan.lowbit.layers import multiply_by_vocabulary
from comfyui_vulkan.patching import Editor

__all__ = ["add_loaders", "multiply_by_vocabulary", "multiply_packed", "patch_on_the_side"]


def multiply_packed(ops: ModuleType, edit: Editor) -> None:
    for part in (layers.keep_fp8, layers.read_as_stored, layers.keep_activations, dispatch.dispatch_packed):
        with edit.optional():
            part(ops, edit)


def patch_on_the_side(model_patcher: ModuleType, edit: Editor) -> None:
    adapters.leave_weights_alone(model_patcher, edit)
    for part in (adapters.hook_on_the_side, side_product.allow):
        with edit.optional():
            part(model_patcher, edit)
