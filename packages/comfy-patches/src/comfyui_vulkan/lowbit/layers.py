"""Linear layers and embeddings read their weights as stored, instead of a copy cast to the input's dtype."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import qlinear_op
from comfyui_vulkan.lowbit import side_product
from comfyui_vulkan.lowbit.gguf_tensor import looked_up
from comfyui_vulkan.lowbit.weights import FP8, is_low_bit, packed, packed_sections
from comfyui_vulkan.patches.device import is_vulkan
from comfyui_vulkan.patching import Editor
from qlinear_op.formats import FLOATS


def is_ours(source: Any) -> bool:
    return type(source) is Tensor and source.device.type == "vk" and source.dtype in FLOATS


def linear(layer: Any, source: Tensor, bias: Tensor | None) -> Tensor | None:
    """The product with a layer's weight and its patches, wherever those are kept. None leaves it to ComfyUI."""
    stored = layer.weight
    if not is_ours(source) or not (sections := packed_sections(stored)):
        return None
    if torch.is_grad_enabled() and (stored.requires_grad or (source.requires_grad and layer.weight_function)):
        return None
    functions, device = layer.weight_function, source.device
    factors = side_product.factors(functions, stored, source.dtype) if functions else ()
    if factors is None and not is_low_bit(stored):
        return None
    if sections[0].data.device != device:
        sections = [qlinear_op.moved(section, device) for section in sections]
        factors = factors and tuple(factor.to(device) for factor in factors)
    if bias is not None and layer.bias_function:
        bias = _applied(layer.bias_function, bias.to(device, torch.float32, copy=True))
    elif bias is not None and bias.device != device:
        bias = bias.to(device)
    if factors is None:
        parts = [qlinear_op.dequantize(section) for section in sections]
        dense = _applied(functions, torch.cat(parts) if len(parts) > 1 else parts[0]).to(source.dtype)
        return torch.nn.functional.linear(source, dense, bias if bias is None else bias.to(source.dtype))
    # A file can mark the layers whose activations must not be quantised.
    multiply = functools.partial(qlinear_op.linear, exact=getattr(layer, "_full_precision_mm_config", False))
    if len(sections) == 1:
        return multiply(source, sections[0], bias, *factors)
    heights = [section.rows for section in sections]
    biases = [None] * len(sections) if bias is None else bias.split(heights)
    sides = [(factors[0], up) for up in factors[1].split(heights)] if factors else [()] * len(sections)
    parts = [multiply(source, rows, own, *side) for rows, own, side in zip(sections, biases, sides, strict=True)]
    return torch.cat(parts, -1)


def _applied(functions: list[Callable[[Tensor], Tensor]], value: Tensor) -> Tensor:
    return functools.reduce(lambda patched, function: function(patched), functions, value)


def _linear(original: Any, self: Any, input: Tensor) -> Tensor:
    out = linear(self, input, self.bias)
    return original(self, input) if out is None else out


def _mixed_linear(
    original: Any, self: Any, input: Tensor, compute_dtype: Any, want_requant: bool, weight_only_quant: bool
) -> Tensor:
    """The other arguments say only how ComfyUI would cast the weight."""
    out = linear(self, input, self.bias)
    return original(self, input, compute_dtype, want_requant, weight_only_quant) if out is None else out


def _embedding(original: Any, self: Any, input: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    stored = self.weight
    wanted = input.device.type == "vk" and is_low_bit(stored)
    if not wanted or self.weight_function or self.max_norm is not None or (table := packed(stored)) is None:
        return original(self, input, out_dtype)
    return looked_up(table, input, out_dtype or stored.dtype)


def read_as_stored(ops: ModuleType, edit: Editor) -> None:
    for operations in (ops.disable_weight_init, ops.fp8_ops):
        edit.restate(operations.Linear, "forward_comfy_cast_weights")(_linear)
    edit.restate(ops.disable_weight_init.Embedding, "forward_comfy_cast_weights")(_embedding)


def keep_activations(ops: ModuleType, edit: Editor) -> None:
    """ComfyUI's mixed-precision layers would quantise their inputs for kernels that this device lacks."""

    @edit.wrap(ops)
    def mixed_precision_ops(original: Any, quant_config: Any, compute_dtype: Any, full_precision_mm: bool) -> Any:
        operations = original(quant_config, compute_dtype, True)
        with edit.later() as inner:
            inner.restate(operations.Linear, "forward_comfy_cast_weights")(_mixed_linear)
            inner.restate(operations.Embedding, "forward_comfy_cast_weights")(_embedding)
        return operations

    if hasattr(ops, "use_quantized_matmul"):  # by which later versions undo that while they generate text

        @edit.wrap(ops)
        def use_quantized_matmul(original: Any, model: Any, device: torch.device) -> Any:
            return contextlib.nullcontext() if device.type == "vk" else original(model, device)

    # Older versions have no such shortcut, and later ones pass it over for these layers.
    if hasattr(ops, "INPUT_ACT_EAGER") and not hasattr(ops, "linear_input_act_"):

        @edit.restate(ops)
        def linear_input_act(original: Any, linear: Any, x: Tensor, input_act: str) -> Tensor:
            return linear(ops.INPUT_ACT_EAGER[input_act](x))


def multiply_by_vocabulary(llama: ModuleType, edit: Editor) -> None:
    """ComfyUI would cast the whole table for each token that it generates."""

    def logits(original: Any, self: Any, x: Tensor) -> Tensor:
        head = getattr(self.model, "lm_head", None) or self.model.embed_tokens
        out = linear(head, x[:, -1:], None) if head.bias is None else None
        return original(self, x) if out is None else out

    for name in ("BaseGenerate", "BaseQwen3"):
        with edit.optional():
            edit.restate(getattr(llama, name))(logits)


def keep_fp8(ops: ModuleType, edit: Editor) -> None:
    """Without fp8 arithmetic, ComfyUI widens an fp8 file whenever the result fits the card."""
    management = ops.comfy.model_management

    @edit.wrap(management)
    def unet_dtype(original: Any, device: Any, model_params: int, supported_dtypes: Any, weight_dtype: Any) -> Any:
        if weight_dtype in FP8 and is_vulkan(management, device):
            model_params = -1  # too many to widen; a dtype flag still comes first
        return original(device, model_params, supported_dtypes, weight_dtype)
