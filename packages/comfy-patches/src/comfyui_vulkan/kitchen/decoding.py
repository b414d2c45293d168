"""A language model's layer for one new token, as three operators where ComfyUI calls 27.

Generation is bound by the host's time for each operator. Only the middle one, attention, changes shape between tokens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from comfyui_vulkan.kitchen.transformer import gated, split_heads
from comfyui_vulkan.lowbit.weights import packed
from qlinear_op.kernels.planners import linear
from vk_runtime.backend.planning import planned
from vk_runtime.kernels.core.expression import Result, formula
from vk_runtime.kernels.core.plan import Plan
from vk_runtime.kernels.core.view import Unsupported, View
from vk_runtime.kernels.norm.rows import Mode, normalise_rows
from vk_runtime.kernels.rotary.rotate import Norm, rotate

_ACTIVATIONS = {"silu": functional.silu, "gelu tanh": lambda x: functional.gelu(x, approximate="tanh")}

Part = Any
"""A norm's gain and epsilon, or a linear layer's arguments to qlinear's planner. None where the model lacks it."""


class Layer(NamedTuple):
    """The weights on either side of attention."""

    before: tuple[Part, ...]
    after: tuple[Part, ...]


def _normalise(plan: Plan, x: View, norm: Part) -> View:
    if norm is None:
        return x
    out, (gain, epsilon) = plan.empty(x.shape, x.dtype), norm
    normalise_rows(plan, Mode.RMS_NORM, x, x.shape[-1], out, formula("x * gain", x=Result(), gain=gain), epsilon)
    return out


def _add(plan: Plan, x: View, change: View) -> View:
    return plan.elementwise(plan.empty(x.shape, x.dtype), formula("x + change", x=x, change=change))


@planned
def _before_attention(plan: Plan, x: View, matrices: View, key_place: View, value_place: View, *parts: Part) -> View:
    """Fills the token's places in the cache, and returns its query. All three are [batch, heads, 1, size]."""
    norm, *projections, query_norm, key_norm = parts
    x, size = _normalise(plan, x, norm), key_place.shape[-1]
    query, key, value = (split_heads(linear(plan, x, *projection), size) for projection in projections)
    plan.elementwise(value_place, value)
    rotate(plan, key, matrices, key_place, True, key_norm and Norm(*key_norm))
    rotate(plan, query, matrices, out := plan.empty(query.shape, x.dtype), True, query_norm and Norm(*query_norm))
    return out


@planned
def _after_attention(plan: Plan, x: View, attended: View, *parts: Part) -> View:
    output, attention_norm, norm, gate, up, activation, down, feed_forward_norm = parts
    joined = plan.reshape(attended, (x.shape[0], 1, attended.count // x.shape[0]))
    x = _add(plan, x, _normalise(plan, linear(plan, joined, *output), attention_norm))
    normalised = _normalise(plan, x, norm)
    hidden = gated(plan, activation, linear(plan, normalised, *gate), linear(plan, normalised, *up))
    return _add(plan, x, _normalise(plan, linear(plan, hidden, *down), feed_forward_norm))


def _describe(block: Any, device: torch.device, dtype: torch.dtype) -> Layer:
    """Refuses a block that is offloaded, or that has more to it than its weights: a LoRA, a hook, another's class."""
    for module in list(block.modules())[1:]:
        hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        patched = getattr(module, "weight_function", None) or getattr(module, "bias_function", None)
        patched = patched or getattr(module, "pre_quant_scale", None) is not None
        if hooked or patched or not type(module).__module__.startswith(("comfy.", "comfyui_vulkan.")):
            raise Unsupported("a changed layer")

    def projection(module: Any) -> Part:
        weight, bias = packed(module.weight), module.bias
        if weight is None or weight.data.device != device or (bias is not None and bias.device != device):
            raise Unsupported("a weight that is elsewhere, or in an unknown format")
        return bias, None, None, *weight

    def norm(module: Any) -> Part:
        return module and ((module.weight + 1.0 if module.add else module.weight).to(device, dtype), module.eps)

    attention, mlp, probe = block.self_attn, block.mlp, torch.linspace(-3, 3, 7, device="cpu")
    activation = next((name for name, f in _ACTIVATIONS.items() if torch.equal(f(probe), mlp.activation(probe))), None)
    if activation is None:
        raise Unsupported("an unknown activation")
    norms = [None, block.post_attention_layernorm, None]
    if hasattr(block, "pre_feedforward_layernorm"):  # Gemma normalises what each branch adds, too
        norms = [block.post_attention_layernorm, block.pre_feedforward_layernorm, block.post_feedforward_layernorm]
    query, key, value, output = map(
        projection, (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
    )
    gate, up, down = map(projection, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    first, middle, last = map(norm, norms)
    return Layer(
        (norm(block.input_layernorm), query, key, value, norm(attention.q_norm), norm(attention.k_norm)),
        (output, first, middle, gate, up, activation, down, last),
    )


_layers = WeakIdKeyDictionary()  # by a layer's cache of keys, which lasts for one text
_matrices = WeakIdKeyDictionary()  # by the table of cosines, which lasts for one token


def decode(block: Any, x: Tensor, tables: Any, cache: Any, window: int | None) -> tuple[Tensor, Any] | None:
    """What a block of `comfy.text_encoders.llama` returns for one token. None leaves the token to the block."""
    keys, values, index = cache
    if (layer := _layers.get(keys, ())) is None or index >= keys.shape[2]:
        return None
    cos, sin, negative_sin = tables
    if (matrices := _matrices.get(cos)) is None:
        first, second = cos.chunk(2, dim=-1)
        matrices = _matrices[cos] = torch.stack([first, negative_sin, sin, second], dim=-1).unflatten(-1, (2, 2))
    start = max(0, index + 1 - window) if window else 0
    try:
        if not layer:
            layer = _layers[keys] = _describe(block, x.device, x.dtype)
        query = _before_attention(x, matrices, keys.narrow(2, index, 1), values.narrow(2, index, 1), *layer.before)
        seen_keys, seen_values = (tensor.narrow(2, start, index + 1 - start) for tensor in (keys, values))
        attended = functional.scaled_dot_product_attention(query, seen_keys, seen_values, enable_gqa=True)
        return _after_attention(x, attended, *layer.after), (keys, values, index + 1)
    except Unsupported:
        _layers[keys] = None
        return None
