"""A low-bit weight is never changed by a LoRA or another adapter.

Resident or not, its layer carries the patches the way ComfyUI's offloaded layers do, as weight functions. Where those
are all plain LoRAs, they become two thin matrices beside the weight.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import comfy
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from comfyui_vulkan.lowbit.gguf_tensor import is_gguf
from comfyui_vulkan.lowbit.weights import is_low_bit
from comfyui_vulkan.patching import Editor
from qlinear_op import Packed

_RANK_STEP = 8  # keeps the rows of `up` aligned
_FUNCTIONS = ("weight_function", "bias_function")


def factors(functions: Sequence[Any], weight: Packed[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...] | None:
    """(down, up) on the weight's device, if a layer's weight functions only add their product to it."""
    function = functions[0]
    if len(functions) > 1 or type(function) is not comfy.model_patcher.LowVramPatch:
        return None
    wanted = (dtype, weight.data.device)
    if getattr(function, "factors_for", None) != wanted:
        joined = _joined(function.patches[function.key], weight.rows, weight.depth)
        function.factors = joined and tuple(factor.to(dtype).to(weight.data.device) for factor in joined)
        function.factors_for = wanted
    return function.factors


def _is_plain_lora(patch: tuple[Any, ...]) -> bool:
    _, adapter, model_strength, _, function = patch
    is_lora = type(adapter) is comfy.weight_adapter.LoRAAdapter
    return is_lora and model_strength == 1 and function is None and all(part is None for part in adapter.weights[3:])


def _joined(patches: Sequence[tuple[Any, ...]], rows: int, depth: int) -> tuple[Tensor, Tensor] | None:
    """The patches side by side along the rank. One for a slice of the weight is zero elsewhere."""
    if not all(map(_is_plain_lora, patches)):
        return None
    total = -(-sum(len(patch[1].weights[1]) for patch in patches) // _RANK_STEP) * _RANK_STEP
    downs, ups, first = torch.zeros(total, depth, device="cpu"), torch.zeros(rows, total, device="cpu"), 0
    for strength, adapter, _, offset, _ in patches:
        up, down, alpha = adapter.weights[:3]
        rank = len(down)
        places = [ups[:, first : first + rank], downs[first : first + rank]]
        if offset is not None:
            places[offset[0]] = places[offset[0]].narrow(*offset)
        if [place.shape for place in places] != [up.flatten(1).shape, down.flatten(1).shape]:
            return None  # ComfyUI reports it
        places[0].copy_(up.flatten(1)).mul_(strength * (1 if alpha is None else alpha / rank))
        places[1].copy_(down.flatten(1))
        first += rank
    return downs, ups


def _carriers(patcher: Any) -> dict[str, Any]:
    """The layer of each patched weight and bias that is to be left as it is."""
    found = {}
    for key in patcher.patches:
        path, _, name = key.rpartition(".")
        layer = comfy.utils.get_attr(patcher.model, path) if path and name in ("weight", "bias") else None
        weight = getattr(layer, "weight", None)
        if not (hasattr(layer, "weight_function") and is_low_bit(weight)):
            continue
        # Models read norms' weights and small tables directly. A merge would upload a second model at every step.
        called = isinstance(weight, QuantizedTensor) or (weight.dim() > 1 and not isinstance(layer, torch.nn.Embedding))  # type: ignore[union-attr]
        merged = any(isinstance(patch[1], list) for patch in patcher.patches.get(f"{path}.weight", ()))
        if is_gguf(weight) or (patcher.load_device.type == "vk" and called and not merged):
            found[key] = layer
    return found


def _without_patches(functions: Sequence[Any]) -> list[Any]:
    return [function for function in functions if not isinstance(function, comfy.model_patcher.LowVramPatch)]


def _hand_over(patcher: Any, carriers: dict[str, Any]) -> None:
    for key, layer in carriers.items():
        name = f"{key.rpartition('.')[2]}_function"
        # A backup means that a caller had the patches merged into the weight.
        ours = [] if key in patcher.backup else [comfy.model_patcher.LowVramPatch(key, {key: patcher.patches[key][:]})]
        setattr(layer, name, ours + _without_patches(getattr(layer, name)))


def _factor_bytes(patcher: Any, carriers: dict[str, Any]) -> int:
    patches = (patch for key in carriers for patch in patcher.patches[key] if _is_plain_lora(patch))
    return sum(2 * factor.numel() for patch in patches for factor in patch[1].weights[:2])


def patch_on_the_side(model_patcher: ModuleType, edit: Editor) -> None:
    edit.expect(model_patcher, "LowVramPatch", "ModelPatcher", "LazyCastingParamPiece")
    patcher_class = model_patcher.ModelPatcher

    @edit.wrap(patcher_class)
    def load(
        original: Any,
        self: Any,
        device_to: Any = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
    ) -> None:
        carriers = self.left_unpatched = {} if force_patch_weights else _carriers(self)
        room = max(lowvram_model_memory - _factor_bytes(self, carriers), 0)
        try:
            original(self, device_to, room, force_patch_weights, full_load)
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
            _hand_over(self, _carriers(self))  # ComfyUI has added the same patches again
        return freed

    @edit.wrap(patcher_class)
    def unpatch_model(original: Any, self: Any, device_to: Any = None, unpatch_weights: bool = True) -> None:
        for layer in self.model.modules() if unpatch_weights else ():
            for name in _FUNCTIONS:
                if functions := getattr(layer, name, None):
                    setattr(layer, name, _without_patches(functions))
        original(self, device_to, unpatch_weights)

    @edit.wrap(patcher_class)
    def model_state_dict_for_saving(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI patches a weight on its way to the file unless the layer is marked as patched already."""
        unmerged = {layer for key, layer in _carriers(self).items() if key not in self.backup}
        unmerged |= {layer for layer in self.model.modules() if is_gguf(getattr(layer, "weight", None))}
        marked = [layer for layer in unmerged if getattr(layer, "comfy_patched_weights", False)]
        try:
            for layer in marked:
                layer.comfy_patched_weights = False
            return original(self, *args, **kwargs)
        finally:
            for layer in marked:
                layer.comfy_patched_weights = True

    def without_gradient(cls: type[torch.nn.Parameter], caster: Any, key: str, tensor: Tensor) -> Tensor:
        """ComfyUI's stand-in for such a weight asks for a gradient, which integers cannot have."""
        return torch.nn.Parameter.__new__(cls, tensor, False)

    edit.set(model_patcher.LazyCastingParamPiece, __new__=staticmethod(without_gradient))
