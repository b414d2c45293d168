"""The same results from fewer operators, where a model's own code costs measurably more."""

from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from comfyui_vulkan.decoding import Decoding
from comfyui_vulkan.patching import Editor
from vk_runtime.fused import Unsupported, can_fuse, channel_norm, geglu, joined_attention

_IGNORED = frozenset({"attn_precision", "transformer_options", "_inside_attn_wrapper"})  # by attention_pytorch
_SHORTEST_VECTOR = 1e-12  # torch.nn.functional.normalize divides by no less


def attend_without_views(attention: ModuleType, edit: Editor) -> None:
    """ComfyUI makes eleven views to split and join the heads, and a UNet's step is bound by the host's time."""
    # We take the place of the function inside its decorator, so that overrides, the registry and ComfyUI's own choice
    # of an attention function all work as before.
    decorated = attention.attention_pytorch
    [inside] = [cell for cell in decorated.__closure__ if cell.cell_contents is decorated.__wrapped__]

    @edit.restate(inside, "cell_contents")
    def attend(original: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        plain = not args and all(name in _IGNORED or value is None or value is False for name, value in kwargs.items())
        if plain and can_fuse(q) and type(k) is type(v) is Tensor:
            with suppress(Unsupported):
                return joined_attention(q, k, v, heads)
        return original(q, k, v, heads, *args, **kwargs)


def fuse_geglu(attention: ModuleType, edit: Editor) -> None:
    @edit.restate(attention.GEGLU)
    def forward(original: Any, self: Any, x: Tensor) -> Tensor:
        if not can_fuse(x):
            return original(self, x)
        if can_fuse(both := self.proj(x)):
            with suppress(Unsupported):
                return geglu(both)
        values, gate = both.chunk(2, dim=-1)  # a node's hook on the layer must not see a second call
        return values * torch.nn.functional.gelu(gate)


def fuse_decoding(llama: ModuleType, edit: Editor) -> None:
    """For the Llama, Qwen 2 and 3, Mistral and Gemma 2 and 3 families."""
    decoding, attention = Decoding(llama), llama.comfy.ldm.modules.attention

    def forward(
        original: Any,
        self: Any,
        x: Tensor,
        attention_mask: Tensor | None,
        freqs_cis: Any,
        optimized_attention: Any,
        past_key_value: Any,
    ) -> Any:
        one_token = isinstance(past_key_value, tuple) and past_key_value and x.shape[1] == 1
        if one_token and attention_mask is None and optimized_attention is attention.attention_pytorch and can_fuse(x):
            llama.comfy.ops.run_every_op()  # notices Cancel
            tables, window = freqs_cis, None
            if getattr(self, "transformer_type", None) == "gemma3":
                window = self.sliding_attention
                tables = freqs_cis[bool(window)]
            if decoded := decoding.decode(self, x, tables, past_key_value, window):
                return decoded
        return original(self, x, attention_mask, freqs_cis, optimized_attention, past_key_value)

    callees = [*decoding.layers.callees, (attention, "attention_pytorch")]
    edit.restate(llama.TransformerBlock, also=callees)(forward)
    edit.restate(llama.TransformerBlockGemma2, also=callees)(forward)


def keep_krea_norms_narrow(krea: ModuleType, edit: Editor) -> None:
    """Our norm computes in fp32 whatever it reads, so the fp32 copy of its input is only traffic."""

    @edit.restate(krea.RMSNorm)
    def forward(original: Any, self: Any, x: Tensor) -> Tensor:
        if not can_fuse(x):
            return original(self, x)
        gain = self.scale.to(x.device, torch.float32) + 1.0
        return torch.nn.functional.rms_norm(x, x.shape[-1:], gain, self.eps)


def fuse_wan_vae_norms(vae: ModuleType, edit: Editor) -> None:
    """One pass for two, and no vector's length is rounded to 16 bits. Qwen-Image and Krea-2 use this VAE too."""

    @edit.restate(vae.RMS_norm)
    def forward(original: Any, self: Any, x: Tensor) -> Tensor:
        if can_fuse(x) and self.channel_first and self.bias is None and self.scale == x.shape[1] ** 0.5:
            with suppress(Unsupported):
                return channel_norm(x, self.gamma.to(x.device), _SHORTEST_VECTOR**2 / x.shape[1])
        return original(self, x)


def fuse_ltx_vae_norms(pixel_norm: ModuleType, edit: Editor) -> None:
    @edit.restate(pixel_norm.PixelNorm)
    def forward(original: Any, self: Any, x: Tensor) -> Tensor:
        if can_fuse(x) and self.dim == 1:
            with suppress(Unsupported):
                return channel_norm(x, None, self.eps)
        return original(self, x)
