"""Puts a GGUF file's tensors into the layers of a model, as the model wants them shaped and still packed."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor
from torch.nn import Module

from comfyui_vulkan.lowbit.gguf_shapes import is_reshaping
from comfyui_vulkan.lowbit.gguf_tensor import FileTensor


@contextlib.contextmanager
def loading_gguf() -> Iterator[None]:
    """The modules that this thread builds within the block can, until its end, load a GGUF file's state dict."""
    thread = threading.get_ident()
    with contextlib.ExitStack() as hooks:

        def prepare(parent: Module, name: str, module: Module | None) -> None:
            if module is not None and threading.get_ident() == thread:
                hooks.enter_context(module.register_load_state_dict_pre_hook(_fit))

        hooks.enter_context(torch.nn.modules.module.register_module_module_registration_hook(prepare))
        yield


def _fit(module: Any, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *_: Any) -> None:
    for name, wanted in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        stored = state_dict.get(prefix + name)
        if not isinstance(stored, Tensor) or stored.shape == wanted.shape:
            continue
        if not wanted.numel():  # a marker, to which some converters give an element
            state_dict[prefix + name] = wanted
        elif is_reshaping(stored.shape, wanted.shape):
            state_dict[prefix + name] = stored.reshape(wanted.shape)

    weight, layers = state_dict.get(f"{prefix}weight"), comfy.ops.disable_weight_init
    if isinstance(weight, FileTensor) and isinstance(module, layers.Linear | layers.Embedding):
        module.__class__ = _packed_class(module.__class__)
        module.requires_grad_(False)
        state_dict[f"{prefix}weight"] = weight.as_weight(module.weight.dtype)
        local_metadata["assign_to_params_buffers"] = True


class _Packed:
    """What ComfyUI's own quantised layers have beyond the ordinary ones."""

    comfy_cast_weights = True

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        return comfy.ops._quantized_apply(self, *args, **kwargs)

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
def _packed_class(layer: type) -> type:
    return layer if issubclass(layer, _Packed) else type(layer.__name__, (_Packed, layer), {})
