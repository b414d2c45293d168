"""The layers of a block that a fused operator computes whole, and so never calls."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from comfyui_vulkan.fingerprints import Place
from comfyui_vulkan.lowbit.weights import packed
from vk_runtime.fused import Unsupported

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu none": functional.gelu,
    "gelu tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class StockLayers:
    """`kinds` are the classes that a block is made of, beside the linear layers of `ops`."""

    def __init__(self, ops: ModuleType, *kinds: Any) -> None:
        kinds = (*kinds, ops.disable_weight_init.Linear, ops.mixed_precision_ops().Linear)
        self.callees: list[Place] = [(kind, "forward") for kind in (*kinds, torch.nn.Linear)]
        """What a block reaches through its layers."""
        self._forwards = {kind.forward.__code__ for kind in kinds}

    def check(self, block: Any) -> None:
        """Refuses a block that has more to it than its weights: a LoRA, a hook, another's class."""
        hooks = torch.nn.modules.module
        if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
            raise Unsupported("a hook on every layer")
        for module in list(block.modules())[1:]:
            hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
            patched = getattr(module, "weight_function", None) or getattr(module, "bias_function", None)
            patched = patched or getattr(module, "pre_quant_scale", None) is not None
            stock = getattr(type(module).forward, "__code__", None) in self._forwards
            if hooked or patched or not stock or not type(module).__module__.startswith(("comfy.", "comfyui_vulkan.")):
                raise Unsupported("a changed layer")


def projection(layer: Any, device: torch.device) -> tuple[Any, ...]:
    """A linear layer, as `qlinear_op`'s planner takes it."""
    weight, bias = packed(layer.weight), layer.bias
    if weight is None or weight.data.device != device or (bias is not None and bias.device != device):
        raise Unsupported("a weight that is elsewhere, or in an unknown format")
    return bias, None, None, *weight


@functools.lru_cache(maxsize=8)
def activation_name(function: Callable[[Tensor], Tensor]) -> str:
    probe = torch.linspace(-3, 3, 7, device="cpu")
    for name, known in _ACTIVATIONS.items():
        if torch.equal(known(probe), function(probe)):
            return name
    raise Unsupported("an unknown activation")
