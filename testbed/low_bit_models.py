"""Seeded models with low-bit weights, as if loaded from a file. ComfyUI must be importable before a call."""

import contextlib
import functools
import json
import zlib
from typing import Any

import torch
from torch import Tensor

from testbed import seeded

_SETTINGS: dict[str, dict[str, Any]] = {
    "fp8": {"format": "float8_e4m3fn"},
    "int8": {"format": "int8_tensorwise"},
    "convrot": {"format": "int8_tensorwise", "convrot": True},
}
_CODES_PER_DEVIATION = 24
_Q4_K_BLOCKS = 65521  # a prime, so that no two rows are alike
_Q4_K_DEVIATION = 15 * (255 / 12) ** 0.5  # of uniform four-bit codes, under a sub-block scale of 15


def _window(pool: Tensor, path: str, period: int, count: int) -> Tensor:
    start = zlib.crc32(path.encode()) % period // seeded.ALIGNMENT * seeded.ALIGNMENT
    return pool[start : start + count]


def _in_eight_bits(shapes: dict[str, torch.Size], weights: str) -> dict[str, Tensor]:
    codes = torch.randn(seeded.PERIOD, generator=torch.Generator().manual_seed(0)) * _CODES_PER_DEVIATION
    pool = codes.round().clamp(-127, 127).to(torch.float8_e4m3fn if weights == "fp8" else torch.int8)
    pool = pool.repeat(2 + max(shape.numel() for shape in shapes.values()) // seeded.PERIOD)
    state = {}
    for path, shape in shapes.items():
        scale = torch.tensor(shape[1] ** -0.5 / _CODES_PER_DEVIATION)
        state[f"{path}.weight"] = _window(pool, path, seeded.PERIOD, shape.numel()).view(shape)
        state[f"{path}.weight_scale"] = scale if weights == "fp8" else scale.repeat(shape[0], 1)
        state[f"{path}.comfy_quant"] = torch.tensor(list(json.dumps(_SETTINGS[weights]).encode()), dtype=torch.uint8)
    return state


def _in_q4_k(shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    from comfyui_vulkan.lowbit.gguf_tensor import FileTensor

    @functools.cache
    def pool(k: int) -> Tensor:
        """Random codes, centred on zero. Every sub-block's scale and minimum is 15."""
        blocks = torch.randint(256, (_Q4_K_BLOCKS, 144), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
        blocks[:, :4] = (torch.tensor([1, 7.5]) * k**-0.5 / _Q4_K_DEVIATION).half().view(torch.uint8)
        blocks[:, 4:12], blocks[:, 12:16] = 0x0F, 0xFF
        most = max(shape.numel() for shape in shapes.values() if shape[1] == k) // 256
        return blocks.repeat(2 + most // _Q4_K_BLOCKS, 1)

    return {
        f"{path}.weight": FileTensor.of(_window(pool(k), path, _Q4_K_BLOCKS, n * k // 256).view(n, -1), k, ("Q4_K", n))
        for path, (n, k) in shapes.items()
    }


def diffusion_model(architecture: str, weights: str, tiny: bool = False) -> Any:
    """Its linear layers with large weights are packed."""
    import comfy.model_management as management
    import comfy.model_patcher

    dense = seeded.diffusion_model(architecture, tiny)
    config, network = dense.model.model_config, dense.model.diffusion_model
    shapes = {
        path: layer.weight.shape
        for path, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear)
        and (tiny or min(layer.weight.shape) >= 1024)
        and (weights in ("fp8", "int8") or layer.in_features % 256 == 0)
    }
    with contextlib.ExitStack() as stack:
        if weights == "Q4_K":
            from comfyui_vulkan.lowbit.gguf_layers import loading_gguf

            stack.enter_context(loading_gguf())
            packed = _in_q4_k(shapes)
        else:
            config.quant_config, packed = {"mixed_ops": True}, _in_eight_bits(shapes, weights)
        config.set_inference_dtype(dense.model_dtype(), dense.model_dtype())
        model = config.get_model({})
        model.diffusion_model.load_state_dict(network.state_dict() | packed, assign=True)
    return comfy.model_patcher.ModelPatcher(model, dense.load_device, management.unet_offload_device())
