"""Packed weights of random bytes, each with its values according to comfy-kitchen or the gguf package."""

import dataclasses

import gguf
import numpy as np
import torch
from comfy_kitchen import tensor as kitchen
from comfy_kitchen.float_utils import to_blocked

from qlinear_op import FORMATS, Packed

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
GGUF = [name for name, form in FORMATS.items() if form.gguf]
KITCHEN = ["e4m3", "e5m2", "int8", "int8 rows", "int8 convrot", "mxfp8", "nvfp4", "w4a4", "awq"]
PLANES = ["w3a8 codebook", "w4a8 codebook", "w4a8", "w5a8", "w6a8"]
KITCHEN += PLANES
HALF_FIELDS = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2]}
HALF_FIELDS["Q6_K"] = [208]


def all_codes(*shape, seed=0):
    """Shuffled bytes, with each value equally often."""
    count = int(np.prod(shape))
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).to(torch.uint8).view(shape)


def finite(codes, dtype):
    return codes.masked_fill(~codes.view(dtype).float().isfinite(), 0).view(dtype)


def uniform(low, high, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(len(shape))) * (high - low) + low


def gguf_blocks(name, rows, depth, unit=2e-3, seed=0):
    """Every bit is random, but for the fp16 fields, which are finite and of either sign."""
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = all_codes(rows * depth // block, size, seed=seed)
    for place in HALF_FIELDS.get(name, [0]):
        blocks[:, place : place + 2] = uniform(-unit, unit, len(blocks), 1).roll(place).half().view(torch.uint8)
    return blocks.view(rows, -1)


def sample(name, rows, depth, non_finite=False):
    """The weight and its fp32 values."""
    if name in GGUF:
        data = gguf_blocks(name, rows, depth)
        values = gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name])
        return Packed(data, name, rows, depth), torch.from_numpy(values)
    if name in PLANES:
        return _planes(name, rows, depth)
    weight, layout, fields = _kitchen(name, rows, depth, non_finite)
    params = layout.Params(orig_dtype=torch.float32, orig_shape=(rows, depth), **fields)
    if name == "awq":
        params = dataclasses.replace(params, scale=params.scale.float(), zeros=params.zeros.float())
    return weight, layout.dequantize(weight.data, params)[:rows, :depth]


def _planes(name, rows, depth):
    """The pinned comfy-kitchen lacks these, so known codes are packed here. test_newest_kitchen.py asks the library."""
    bits, group = int(name[1]), 32 if name == "w4a8" else 16
    codes, low = all_codes(rows, depth) % (1 << bits), 2 if bits == 3 else 4
    each_bit = np.unpackbits(codes.numpy()[..., None], 2, bits, "little")
    row = np.concatenate([each_bit[..., :low].reshape(rows, -1), each_bit[..., low:].reshape(rows, -1)], 1)
    data = torch.from_numpy(np.packbits(row, 1, "little")).view(torch.int8)
    codebook = uniform(-1, 1, 1 << bits) if "codebook" in name else None
    levels = codes.float() - 2 ** (bits - 1) if codebook is None else codebook[codes.int()]
    scales = uniform(0, 150 / levels.abs().max(), rows, depth // group).to(torch.float32 if name == "w4a8" else E4M3)
    values = (levels * scales.float().repeat_interleave(group, 1)).round().clamp(-127, 127)
    weight = Packed(data, name[:4], rows, depth, uniform(1e-4, 1e-3, rows), scales, codebook=codebook)
    return weight, values * weight.scale[:, None]


def _kitchen(name, rows, depth, non_finite):
    def floats(dtype, *shape):
        return all_codes(*shape).view(dtype) if non_finite else finite(all_codes(*shape), dtype)

    row_scales = uniform(1e-4, 1e-3, rows, 1)
    if name in ("e4m3", "e5m2"):
        dtype = E4M3 if name == "e4m3" else E5M2
        scale = torch.tensor(0.3 / torch.finfo(dtype).max)
        weight = Packed(floats(dtype, rows, depth), "plain", rows, depth, scale)
        return weight, kitchen.TensorCoreFP8Layout, {"scale": scale}
    if name.startswith("int8"):
        scale, rotation = torch.tensor(7e-4) if name == "int8" else row_scales, 256 * (name == "int8 convrot")
        weight = Packed(all_codes(rows, depth).view(torch.int8), "plain", rows, depth, scale, rotation=rotation)
        return weight, kitchen.TensorWiseINT8Layout, {"scale": scale, "convrot": bool(rotation)}
    if name == "mxfp8":
        padded = kitchen.TensorCoreMXFP8Layout.get_padded_shape((rows, depth))
        exponents = all_codes(padded[0], padded[1] // 32, seed=1) // (1 if non_finite else 64) + 116
        scales = to_blocked(exponents, flatten=False).view(torch.float8_e8m0fnu)
        weight = Packed(floats(E4M3, *padded), name, rows, depth, block_scale=scales)
        return weight, kitchen.TensorCoreMXFP8Layout, {"scale": scales}
    if name == "nvfp4":
        down, across = kitchen.TensorCoreNVFP4Layout.get_storage_shape((rows, depth))
        scale, scales = torch.tensor(1e-4), to_blocked(floats(E4M3, down, across // 8), flatten=False)
        weight = Packed(all_codes(down, across), name, rows, depth, scale, scales)
        return weight, kitchen.TensorCoreNVFP4Layout, {"scale": scale, "block_scale": scales}
    data = all_codes(rows, depth // 2).view(torch.int8)
    if name == "w4a4":
        weight = Packed(data, "int4", rows, depth, row_scales[:, 0], rotation=64)
        return weight, kitchen.TensorCoreConvRotW4A4Layout, {"scale": weight.scale, "convrot_groupsize": 64}
    scales, zeros = (
        uniform(1e-3, 1e-2, depth // 64, rows).half(),
        uniform(-0.01, 0.01, depth // 64, rows).half().flip(1),
    )
    weight = Packed(data, name, rows, depth, None, scales, zeros)
    return weight, kitchen.TensorCoreAWQW4A16Layout, {"scale": scales, "zeros": zeros}
