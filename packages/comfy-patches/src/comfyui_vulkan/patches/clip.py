"""Runs a layer of `comfy.clip_model` on the runtime's fused encoder layer."""

from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from comfyui_vulkan.patching import Editor
from comfyui_vulkan.stock_layers import StockLayers, activation_name, projection
from qlinear_op.kernels.planners import linear
from vk_runtime import fused


def fuse_clip_layers(clip: ModuleType, edit: Editor) -> None:
    """In fp32, as ComfyUI computes its text encoders, no weight is rounded on its way to a layer."""
    ops, attention = clip.comfy.ops, clip.comfy.ldm.modules.attention
    layers = StockLayers(ops, clip.CLIPAttention, clip.CLIPMLP, ops.disable_weight_init.LayerNorm)
    encoder = fused.Encoder(linear)

    @edit.restate(
        clip.CLIPLayer, also=[*layers.callees, (torch.nn.LayerNorm, "forward"), (attention, "attention_pytorch")]
    )
    def forward(original: Any, self: Any, x: Tensor, mask: Tensor | None, optimized_attention: Any) -> Any:
        is_plain = optimized_attention is attention.attention_pytorch and (mask is None or mask.dim() in (2, 4))
        if is_plain and fused.can_fuse(x) and x.dtype == torch.float32:
            ops.run_every_op()  # notices Cancel
            with suppress(fused.Unsupported):
                layers.check(self)
                return encoder(x, mask, _weights_of(self, x.device))
        return original(self, x, mask, optimized_attention)


def _weights_of(layer: Any, device: torch.device) -> fused.EncoderWeights:
    def affine(norm: Any) -> tuple[Tensor, Tensor, float]:
        if any(type(part) is not torch.nn.Parameter or part.device != device for part in (norm.weight, norm.bias)):
            raise fused.Unsupported("a norm whose weights are elsewhere")
        return norm.weight, norm.bias, norm.eps

    attention, mlp = layer.self_attn, layer.mlp
    return fused.EncoderWeights(
        attention_input_norm=affine(layer.layer_norm1),
        query_key_value=tuple(
            projection(each, device) for each in (attention.q_proj, attention.k_proj, attention.v_proj)
        ),
        heads=attention.heads,
        output=projection(attention.out_proj, device),
        mlp_input_norm=affine(layer.layer_norm2),
        up=projection(mlp.fc1, device),
        activation=activation_name(mlp.activation),
        down=projection(mlp.fc2, device),
    )
