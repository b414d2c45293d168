"""Runs a block of `comfy.text_encoders.llama` on the runtime's fused decoder layer."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from comfyui_vulkan.fingerprints import Place
from comfyui_vulkan.lowbit.weights import packed
from qlinear_op.kernels.planners import linear
from vk_runtime import fused

_ACTIVATIONS = {"silu": functional.silu, "gelu tanh": lambda x: functional.gelu(x, approximate="tanh")}


class Decoding:
    def __init__(self, llama: ModuleType) -> None:
        ops = llama.comfy.ops
        kinds = (
            llama.Attention,
            llama.MLP,
            llama.RMSNorm,
            ops.disable_weight_init.Linear,
            ops.mixed_precision_ops().Linear,
        )
        self.callees: list[Place] = [(kind, "forward") for kind in (*kinds, torch.nn.Linear)]
        """What a block reaches through its layers."""
        self._forwards = {kind.forward.__code__ for kind in kinds}
        self._decoder = fused.Decoder(linear)
        self._weights = WeakIdKeyDictionary()  # by a block's cache of keys, which lasts for one text
        self._rotations = WeakIdKeyDictionary()  # by the table of cosines, which lasts for one token

    def decode(self, block: Any, x: Tensor, tables: Any, cache: Any, window: int | None) -> tuple[Tensor, Any] | None:
        """What the block returns for one token. None leaves the token to the block."""
        keys, values, index = cache
        if (weights := self._weights.get(keys, ())) is None or index >= keys.shape[2] or isinstance(tables, Tensor):
            return None
        cos, sin, negative_sin = tables
        if (rotations := self._rotations.get(cos)) is None:
            first, second = cos.chunk(2, dim=-1)
            rotations = torch.stack([first, negative_sin, sin, second], dim=-1).unflatten(-1, (2, 2))
            self._rotations[cos] = rotations
        seen = range(max(0, index + 1 - window) if window else 0, index + 1)
        try:
            if not weights:
                self._check_layers(block)
                weights = self._weights[keys] = _weights_of(block, x.device, x.dtype)
            return self._decoder(x, weights, rotations, keys, values, seen), (keys, values, index + 1)
        except fused.Unsupported:
            self._weights[keys] = None
            return None

    def _check_layers(self, block: Any) -> None:
        """Refuses a block that has more to it than its weights: a LoRA, a hook, another's class."""
        hooks = torch.nn.modules.module
        if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
            raise fused.Unsupported("a hook on every layer")
        for module in list(block.modules())[1:]:
            hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
            patched = getattr(module, "weight_function", None) or getattr(module, "bias_function", None)
            patched = patched or getattr(module, "pre_quant_scale", None) is not None
            stock = getattr(type(module).forward, "__code__", None) in self._forwards
            if hooked or patched or not stock or not type(module).__module__.startswith(("comfy.", "comfyui_vulkan.")):
                raise fused.Unsupported("a changed layer")


def _weights_of(block: Any, device: torch.device, dtype: torch.dtype) -> fused.DecoderWeights:
    def projection(module: Any) -> tuple[Any, ...]:
        weight, bias = packed(module.weight), module.bias
        if weight is None or weight.data.device != device or (bias is not None and bias.device != device):
            raise fused.Unsupported("a weight that is elsewhere, or in an unknown format")
        return bias, None, None, *weight

    def projections(owner: Any, merged: str, *apart: str) -> tuple[tuple[Any, ...], ...]:
        return tuple(projection(getattr(owner, name)) for name in ([merged] if hasattr(owner, merged) else apart))

    def norm(module: Any) -> tuple[Tensor, float] | None:
        return module and ((module.weight + 1.0 if module.add else module.weight).to(device, dtype), module.eps)

    attention, mlp, probe = block.self_attn, block.mlp, torch.linspace(-3, 3, 7, device="cpu")
    activation = next((name for name, f in _ACTIVATIONS.items() if torch.equal(f(probe), mlp.activation(probe))), None)
    if activation is None:
        raise fused.Unsupported("an unknown activation")
    norms = [None, block.post_attention_layernorm, None]
    if hasattr(block, "pre_feedforward_layernorm"):  # Gemma normalises what each branch adds, too
        norms = [block.post_attention_layernorm, block.pre_feedforward_layernorm, block.post_feedforward_layernorm]
    return fused.DecoderWeights(
        attention_input_norm=norm(block.input_layernorm),
        query_key_value=projections(attention, "qkv_proj", "q_proj", "k_proj", "v_proj"),
        query_norm=norm(attention.q_norm),
        key_norm=norm(attention.k_norm),
        output=projection(attention.o_proj),
        attention_output_norm=norm(norms[0]),
        mlp_input_norm=norm(norms[1]),
        gate_up=projections(mlp, "gate_up_proj", "gate_proj", "up_proj"),
        activation=activation,
        down=projection(mlp.down_proj),
        mlp_output_norm=norm(norms[2]),
    )
