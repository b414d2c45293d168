"""ComfyUI's linear layers and embeddings keep a GGUF weight as it comes."""

import functools
from types import ModuleType
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from comfyui_vulkan.lowbit.gguf_tensor import FileTensor
from comfyui_vulkan.patching import Editor


def keep_blocks(ops: ModuleType, edit: Editor) -> None:
    edit.expect(ops, "_quantized_apply")

    class Packed:
        """What ComfyUI's own quantised layers have beyond the ordinary ones."""

        comfy_cast_weights = True
        _apply = ops._quantized_apply

        def convert_weight(self, weight: Tensor, **kwargs: Any) -> Tensor:
            return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight

        def set_weight(self: Any, weight: Tensor, return_weight: bool = False, **kwargs: Any) -> Tensor | None:
            """For callers that insist on merging a patch. The result is not packed."""
            if kwargs.get("inplace_update") and not return_weight:
                raise ValueError("A GGUF weight cannot be changed in place, as a model used as a hook would need.")
            weight = weight.to(self.weight.dtype)
            if return_weight:
                return weight
            self.weight = torch.nn.Parameter(weight, requires_grad=False)
            return None

    @functools.cache
    def packed_class(layer: type) -> type:
        return layer if issubclass(layer, Packed) else type(layer.__name__, (Packed, layer), {})

    def _load_from_state_dict(
        original: Any, self: Any, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        if isinstance(weight := state_dict.get(f"{prefix}weight"), FileTensor):
            self.__class__ = packed_class(self.__class__)
            self.requires_grad_(False)
            state_dict = state_dict | {f"{prefix}weight": weight.as_weight(self.weight.dtype)}
            local_metadata = local_metadata | {"assign_to_params_buffers": True}
        original(self, state_dict, prefix, local_metadata, *args)

    edit.wrap(ops.disable_weight_init.Linear)(_load_from_state_dict)
    edit.wrap(ops.disable_weight_init.Embedding)(_load_from_state_dict)
