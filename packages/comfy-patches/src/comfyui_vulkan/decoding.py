"""Runs a block of `comfy.text_encoders.llama` on the runtime's fused decoder layer."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from comfyui_vulkan.stock_layers import StockLayers, activation_name, projection
from qlinear_op.kernels.planners import linear
from vk_runtime import fused


class Decoding:
    def __init__(self, llama: ModuleType) -> None:
        self.layers = StockLayers(llama.comfy.ops, llama.Attention, llama.MLP, llama.RMSNorm)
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
                self.layers.check(block)
                weights = self._weights[keys] = _weights_of(block, x.device, x.dtype)
            return self._decoder(x, weights, rotations, keys, values, seen), (keys, values, index + 1)
        except fused.Unsupported:
            self._weights[keys] = None
            return None


def _weights_of(block: Any, device: torch.device, dtype: torch.dtype) -> fused.DecoderWeights:
    def projections(owner: Any, merged: str, *apart: str) -> tuple[tuple[Any, ...], ...]:
        return tuple(
            projection(getattr(owner, name), device) for name in ([merged] if hasattr(owner, merged) else apart)
        )

    def norm(module: Any) -> tuple[Tensor, float] | None:
        return module and ((module.weight + 1.0 if module.add else module.weight).to(device, dtype), module.eps)

    attention, mlp = block.self_attn, block.mlp
    norms = [None, block.post_attention_layernorm, None]
    if hasattr(block, "pre_feedforward_layernorm"):  # Gemma normalises what each branch adds, too
        norms = [block.post_attention_layernorm, block.pre_feedforward_layernorm, block.post_feedforward_layernorm]
    return fused.DecoderWeights(
        attention_input_norm=norm(block.input_layernorm),
        query_key_value=projections(attention, "qkv_proj", "q_proj", "k_proj", "v_proj"),
        query_norm=norm(attention.q_norm),
        key_norm=norm(attention.k_norm),
        output=projection(attention.o_proj, device),
        attention_output_norm=norm(norms[0]),
        mlp_input_norm=norm(norms[1]),
        gate_up=projections(mlp, "gate_up_proj", "gate_proj", "up_proj"),
        activation=activation_name(mlp.activation),
        down=projection(mlp.down_proj, device),
        mlp_output_norm=norm(norms[2]),
    )
