"""Our int8 attention, in the place of SageAttention and of comfy-kitchen's. ComfyUI's own flags and nodes select it."""

import functools
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

import comfy_kitchen
from torch import Tensor

import vk_runtime
from comfyui_vulkan.patching import Editor

# What node packs import from SageAttention. They differ in their kernels, and not in their arguments.
_SAGE_NAMES = (
    "sageattn",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Each is [batch, heads, tokens, size]."""
    return vk_runtime.int8_attention(q, k, v, attn_mask, 0.0, causal, scale=scale, enable_gqa=q.size(1) != k.size(1))


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    attn_mask: Tensor | None = None,
    **kernel_options: Any,
) -> Tensor:
    if return_lse or tensor_layout not in ("HND", "NHD"):
        raise NotImplementedError("int8 attention on Vulkan takes the layouts HND and NHD, and does not return_lse.")
    if tensor_layout == "NHD":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = _attend(q, k, v, scale=sm_scale, attn_mask=attn_mask, causal=is_causal)
    return out.transpose(1, 2) if tensor_layout == "NHD" else out


def stand_in_for_libraries(management: ModuleType, edit: Editor) -> None:
    """ComfyUI refuses to start if a flag asks for a library that is missing.

    Only the flag makes `sageattention` importable, as some packs use it unasked wherever they find it.
    """
    if management.sage_attention_enabled():
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("sageattention", None))
        vars(module).update(dict.fromkeys(_SAGE_NAMES, sageattn))
        sys.modules[module.__name__] = module
    edit.set_present(
        comfy_kitchen,
        int8_attention_is_available=lambda *device: True,
        int8_attention=_attend,
        prequantize_int8_attention=functools.partial(functools.partial, _attend),
        int8_attention_from_prequantized=lambda attend: attend(),
    )


def register_sage(attention: ModuleType, edit: Editor) -> None:
    """So that nodes can select it for one model, without the flag."""
    vars(attention)["sageattn"] = sageattn  # the name is missing where the library is
    edit.set(attention, SAGE_ATTENTION_SUPPORTS_MASK=True)
    if not attention.get_attention_function("sage", None):
        attention.register_attention_function("sage", attention.attention_sage)
