"""The operators in plain PyTorch, for the CPU and every other device."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .formats import FORMATS, Packed, check, check_product, tiles_across

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def linear(source: Tensor, bias: Tensor | None, down: Tensor | None, up: Tensor | None, *fields: Any) -> Tensor:
    """Differentiable, except with respect to the packed weight."""
    weight = Packed[Tensor](*fields)
    check_product(source, weight, bias, down, up)
    wide = source.float()
    out = functional.linear(
        wide, torch.ops.qlinear.dequantize(torch.float32, *weight), bias if bias is None else bias.float()
    )
    if down is not None and up is not None:
        out = out + functional.linear(functional.linear(wide, down.float()), up.float())
    return out.to(source.dtype)


def dequantize(dtype: torch.dtype, *fields: Any) -> Tensor:
    weight = Packed[Tensor](*fields)
    check(weight)
    if weight.data.is_meta or not weight.data.numel():
        return weight.data.new_empty((weight.rows, weight.depth), dtype=dtype)
    values = _decode(weight)[: weight.rows, : weight.depth]
    if (scale := weight.scale) is not None:
        values = values * (scale if scale.dim() == 2 else scale.reshape(-1, 1))
    if size := weight.rotation:
        values = (values.unflatten(1, (-1, size)) @ _hadamard(size).to(values.device)).flatten(1)
    return values.to(dtype).contiguous()


def _decode(weight: Packed[Tensor]) -> Tensor:
    if weight.format == "plain":
        return weight.data.to(torch.float32, copy=True)
    data = weight.data.view(torch.uint8)
    if FORMATS[weight.format].gguf:
        import gguf  # it takes a while

        decoded = gguf.dequantize(data.cpu().contiguous().numpy(), gguf.GGMLQuantizationType[weight.format])
        return torch.from_numpy(decoded).to(data.device)
    if FORMATS[weight.format].planes:
        return _from_planes(weight)
    if weight.format == "mxfp8":
        scales = (_untiled_scales(weight).int() << 23).view(torch.float32)
        return data[: weight.rows].view(torch.float8_e4m3fn).float() * scales
    low, high = data & 15, data >> 4
    if weight.format == "nvfp4":
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=data.device)
        codes = torch.stack([high, low], 2).flatten(1)[: weight.rows]
        return values[codes.int()] * _untiled_scales(weight).view(torch.float8_e4m3fn).float()
    codes = torch.stack([low, high], 2).flatten(1)
    if weight.block_scale is None or weight.block_zero is None:
        return (codes ^ 8).float() - 8
    groups = codes.unflatten(1, (len(weight.block_scale), -1)).float()
    return ((groups - 8) * weight.block_scale.T[..., None] + weight.block_zero.T[..., None]).flatten(1)


def _from_planes(weight: Packed[Tensor]) -> Tensor:
    assert weight.block_scale is not None
    widths = FORMATS[weight.format].planes
    planes = weight.data.view(torch.uint8).split([weight.depth * width // 8 for width in widths], 1)
    codes, bits = torch.zeros((), dtype=torch.uint8, device=weight.data.device), 0
    for plane, width in zip(planes, widths, strict=True):
        fields = torch.stack([plane >> shift & (1 << width) - 1 for shift in range(0, 8, width)], 2).flatten(1)
        codes, bits = codes | fields << bits, bits + width
    levels = codes.float() - (1 << bits - 1) if weight.codebook is None else weight.codebook[codes.int()]
    groups = levels.unflatten(1, (weight.block_scale.shape[1], -1)) * weight.block_scale.float()[..., None]
    return groups.round().clamp(-127, 127).flatten(1)


def _untiled_scales(weight: Packed[Tensor]) -> Tensor:
    """The byte of scale for each element."""
    assert weight.block_scale is not None
    form, down, across = FORMATS[weight.format], -(-weight.rows // 128), tiles_across(weight)
    tiles = weight.block_scale.view(torch.uint8).flatten()[: down * across * 512].view(down, across, 32, 4, 4)
    scales = tiles.permute(0, 3, 2, 1, 4).reshape(down * 128, across * 4)
    return scales[: weight.rows, : weight.data.shape[1] // form.block_bytes].repeat_interleave(form.block, 1)


def _hadamard(size: int) -> Tensor:
    smallest = 0.5 - torch.eye(4).flip(0)
    return functools.reduce(torch.kron, [smallest] * (size.bit_length() // 2))
