"""A low-bit weight is never changed by a LoRA or another adapter.

Resident or not, its layer carries the patches the way ComfyUI's offloaded layers do, as weight functions.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import comfy
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from comfyui_vulkan.lowbit.gguf_tensor import is_gguf
from comfyui_vulkan.lowbit.side_product import is_plain_lora
from comfyui_vulkan.lowbit.weights import is_low_bit
from comfyui_vulkan.patching import Editor

_FUNCTIONS = ("weight_function", "bias_function")


def _carriers(patcher: Any, patches: Mapping[str, Any]) -> dict[str, Any]:
    """The layer of each patched weight and bias that is to be left as it is."""
    found = {}
    for key in patches:
        path, _, name = key.rpartition(".")
        layer = comfy.utils.get_attr(patcher.model, path) if path and name in ("weight", "bias") else None
        (weight,) = getattr(layer, "unwidened", [getattr(layer, "weight", None)])
        if not (hasattr(layer, "weight_function") and is_low_bit(weight)):
            continue
        # Models read norms' weights and small tables directly. A merge would upload a second model at every step.
        called = isinstance(weight, QuantizedTensor) or (weight.dim() > 1 and not isinstance(layer, torch.nn.Embedding))
        merged = any(isinstance(patch[1], list) for patch in patches.get(f"{path}.weight", ()))
        if is_gguf(weight) or (patcher.load_device.type == "vk" and called and not merged):
            found[key] = layer
    return found


def _widen(patcher: Any) -> None:
    """Pads each weight that a patch widens, as Flux's Canny and Depth LoRAs do its `img_in`.

    The model reads that weight's shape to know its inputs, which a patch on the side would not change.
    """
    for key, patches in patcher.patches.items():
        path, _, name = key.rpartition(".")
        layer: Any = comfy.utils.get_attr(patcher.model, path) if path and name == "weight" else None
        if not hasattr(layer, "weight_function") or key in patcher.backup:
            continue
        weight = layer.weight
        if (shape := tuple(comfy.lora.calculate_shape(patches, weight, key))) != weight.shape:
            values = weight.to(torch.float32).dequantize() if isinstance(weight, QuantizedTensor) else weight
            layer.weight = torch.nn.Parameter(comfy.lora.pad_tensor_to_shape(values, shape), requires_grad=False)
            layer.unwidened = [weight.to(patcher.offload_device)]  # in a list, or it would count as a parameter


def _without_patches(functions: Sequence[Any]) -> list[Any]:
    """Hooks stay, as do the wrappers of other code."""
    patch = comfy.model_patcher.LowVramPatch
    return [function for function in functions if not isinstance(function, patch) or hasattr(function, "is_hook")]


def _functions_of(key: str) -> str:
    return f"{key.rpartition('.')[2]}_function"


def _hand_over(patcher: Any, carriers: dict[str, Any]) -> None:
    for key, layer in carriers.items():
        name = _functions_of(key)
        # A backup means that a caller had the patches merged into the weight.
        ours = [] if key in patcher.backup else [comfy.model_patcher.LowVramPatch(key, {key: patcher.patches[key][:]})]
        setattr(layer, name, ours + _without_patches(getattr(layer, name)))


def _factor_bytes(patcher: Any, carriers: dict[str, Any]) -> int:
    patches = (patch for key in carriers for patch in patcher.patches[key] if is_plain_lora(patch))
    return sum(2 * factor.numel() for patch in patches for factor in patch[1].weights[:2])


def leave_weights_alone(model_patcher: ModuleType, edit: Editor) -> None:
    edit.expect(model_patcher, "LowVramPatch")
    edit.expect(model_patcher.comfy.lora, "calculate_shape", "pad_tensor_to_shape")
    patcher_class = model_patcher.ModelPatcher

    @edit.wrap(patcher_class)
    def load(original: Any, self: Any, device_to: Any, lowvram_model_memory: float, force_patch_weights: bool) -> None:
        if not force_patch_weights:
            _widen(self)
        carriers = self.left_unpatched = {} if force_patch_weights else _carriers(self, self.patches)
        room = max(lowvram_model_memory - _factor_bytes(self, carriers), 0)
        try:
            original(self, device_to, room, force_patch_weights)
        finally:
            self.left_unpatched = {}
        _hand_over(self, carriers)

    @edit.wrap(patcher_class)
    def patch_weight_to_device(original: Any, self: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        return None if key in getattr(self, "left_unpatched", ()) else original(self, key, *args, **kwargs)

    @edit.wrap(patcher_class)
    def partially_unload(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        freed = original(self, *args, **kwargs)
        if getattr(self.model, "current_weight_patches_uuid", None) == self.patches_uuid:
            _hand_over(self, _carriers(self, self.patches))  # ComfyUI has added the same patches again
        return freed

    @edit.wrap(patcher_class)
    def unpatch_model(original: Any, self: Any, device_to: Any, unpatch_weights: bool) -> None:
        for layer in self.model.modules() if unpatch_weights else ():
            for name in _FUNCTIONS:
                if functions := getattr(layer, name, None):
                    setattr(layer, name, _without_patches(functions))
        original(self, device_to, unpatch_weights)
        for layer in self.model.modules() if unpatch_weights else ():
            for weight in vars(layer).pop("unwidened", ()):
                layer.weight = torch.nn.Parameter(weight.to(layer.weight.device), requires_grad=False)

    @edit.wrap(patcher_class)
    def model_state_dict_for_saving(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI patches a weight on its way to the file unless the layer is marked as patched already."""
        unmerged = {layer for key, layer in _carriers(self, self.patches).items() if key not in self.backup}
        unmerged |= {layer for layer in self.model.modules() if is_gguf(getattr(layer, "weight", None))}
        marked = [layer for layer in unmerged if getattr(layer, "comfy_patched_weights", False)]
        try:
            for layer in marked:
                layer.comfy_patched_weights = False
            return original(self, *args, **kwargs)
        finally:
            for layer in marked:
                layer.comfy_patched_weights = True

    def without_gradient(original: Any, cls: Any, caster: Any, state_dict_key: str, tensor: Tensor) -> Tensor:
        """ComfyUI's stand-in for such a weight asks for a gradient, which integers cannot have."""
        if tensor.is_floating_point():
            return original(cls, caster, state_dict_key, tensor)
        return torch.nn.Parameter.__new__(cls, tensor, False)

    with edit.optional():
        edit.wrap(model_patcher.LazyCastingParamPiece, "__new__")(without_gradient)


def hook_on_the_side(model_patcher: ModuleType, edit: Editor) -> None:
    """The same for hooks: patches that come and go with a prompt, a mask or a step."""
    patcher_class = model_patcher.ModelPatcher
    edit.expect(patcher_class, "get_combined_hook_patches")

    @edit.wrap(patcher_class)
    def patch_hooks(original: Any, self: Any, hooks: Any) -> None:
        patches = {
            key: listed for key, listed in self.get_combined_hook_patches(hooks).items() if _are_adapters(listed)
        }
        carriers = self.left_unhooked = _carriers(self, patches)
        original(self, hooks)
        for key, layer in carriers.items():
            function = model_patcher.LowVramPatch(key, patches)
            function.is_hook = True
            setattr(layer, _functions_of(key), [*getattr(layer, _functions_of(key)), function])
        self.model.hooked_layers = carriers

    @edit.wrap(patcher_class)
    def patch_hook_weight_to_device(
        original: Any, self: Any, hooks: Any, combined_patches: Any, key: str, *args: Any, **kwargs: Any
    ) -> None:
        if key not in getattr(self, "left_unhooked", ()):
            original(self, hooks, combined_patches, key, *args, **kwargs)

    @edit.wrap(patcher_class)
    def unpatch_hooks(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        for key, layer in vars(self.model).pop("hooked_layers", {}).items():
            name = _functions_of(key)
            setattr(layer, name, [function for function in getattr(layer, name) if not hasattr(function, "is_hook")])
        original(self, *args, **kwargs)


def _are_adapters(patches: Sequence[tuple[Any, ...]]) -> bool:
    """A whole model used as a hook needs the weights that ComfyUI passes only when it merges."""
    return not any(
        isinstance(patch[1], tuple) and isinstance(kind := patch[1][0], str) and kind == "model_as_lora"
        for patch in patches
    )
