"""Quantising to GGUF's block types. Each encoder takes [blocks, elements], and gives the bytes and what they stand for.

A K-quant's block has sub-blocks, whose scales are themselves small integers times an fp16 number. Each sub-block's
grid is the best of several: the values are rounded under a slightly stretched grid, which is then fitted to those codes
by least squares.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from modelutils.maths.slabs import slabs

_AFFINE_STRETCHES = (-0.8, -0.5, -0.2, 0.1, 0.4, 0.7, 1.0)  # in steps of the grid, over its whole range
_SYMMETRIC_STRETCHES = (-0.9, -0.7, -0.5, -0.3, -0.1, 0.1, 0.3, 0.5, 0.7, 0.9)


def _inverse(values: Tensor) -> Tensor:
    """Zero for zero."""
    return values.reciprocal().nan_to_num_(0, 0, 0)


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _best(candidates: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Of pairs (loss, parameters), the parameters of least loss in each sub-block."""
    pending = iter(candidates)
    least, best = next(pending)
    for loss, parameters in pending:
        best, least = parameters.where(loss < least, best), loss.minimum(least)
    return best


def _in_steps(values: Tensor, peak: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The sub-blocks' values as integers times one fp16 step for the block. `peak` becomes `low` or else `high`."""
    step = (peak / (low or high)).half().float()
    return (values * _inverse(step)).round_().clamp_(low, high), step


def _extreme(values: Tensor, axis: int) -> Tensor:
    """The value of largest magnitude, with its sign."""
    high, low = values.amax(axis, keepdim=True), values.amin(axis, keepdim=True)
    return high.where(high > -low, low)


def _joined(*fields: Tensor) -> Tensor:
    """fp16 fields as their two bytes, and the others, which hold integers, as one."""
    as_bytes = (f.flatten(1).view(torch.uint8) if f.dtype == torch.float16 else f.flatten(1) for f in fields)
    return torch.cat([f if f.dtype == torch.uint8 else f.to(torch.int16).to(torch.uint8) for f in as_bytes], 1)


def _packed(fields: Tensor, axis: int, bits: int) -> Tensor:
    """The entries along an axis side by side in a byte, the first in its lowest bits."""
    first, *others = fields.unbind(axis)
    for index, other in enumerate(others, 1):
        first = first | other << index * bits
    return first


def _q8_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    step = (blocks.abs().amax(1, keepdim=True) / 127).half()
    codes = (blocks * _inverse(step.float())).round_().clamp_(-127, 127)
    return _joined(step, codes), codes * step.float()


def _affine(blocks: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Q4_K and Q5_K: eight sub-blocks of 32, each `scale * code - offset` with an offset that is not negative."""
    values, top = blocks.reshape(-1, 8, 32), (1 << bits) - 1
    low = values.amin(2, keepdim=True).clamp_max_(0)
    raised, mean = values - low, values.mean(2, keepdim=True)
    shares = raised * _inverse(raised.amax(2, keepdim=True))

    def fitted(stretch: float) -> tuple[Tensor, Tensor]:
        codes = (shares * (top + stretch)).round_().clamp_(0, top)
        count, squares, products = _sum(codes), _sum(codes * codes), _sum(codes * values)
        scale = (products - count * mean) * _inverse(squares - count * count / 32)
        offset = scale * count / 32 - mean
        scale, offset = scale.where(offset > 0, products * _inverse(squares)), offset.clamp_min_(0)
        # The squared error, less the values' own squares, which all candidates share.
        loss = scale * (scale * squares - 2 * (products + offset * count)) + 32 * offset * (offset + 2 * mean)
        return loss, torch.cat([scale, offset], 2)

    best = _best(map(fitted, _AFFINE_STRETCHES))
    levels, steps = _in_steps(best, best.amax(1, keepdim=True), 0, 63)
    scale, offset = (levels * steps).split(1, 2)
    codes = (values + offset).mul_(_inverse(scale)).round_().clamp_(0, top)
    stored, (first, last) = codes.to(torch.uint8), levels.to(torch.uint8).mT.split(4, 2)
    scales = first | last >> 4 << 6, _packed(last & 15, 1, 4)
    high_bits = [_packed(stored >> 4, 1, 1)] if bits == 5 else []
    nibbles = _packed((stored & 15).reshape(-1, 4, 2, 32), 2, 4)
    return _joined(steps.half(), *scales, *high_bits, nibbles), codes.mul_(scale).sub_(offset)


def _q6_k(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Sixteen sub-blocks of 16, each `scale * code` for codes from -32 to 31. The scale's sign puts the peak at -32."""
    values = blocks.reshape(-1, 16, 16)
    shares = values * _inverse(_extreme(values, 2))

    def fitted(stretch: float) -> tuple[Tensor, Tensor]:
        codes = (shares * -(32 + stretch)).round_().clamp_(-32, 31)
        products = _sum(codes * values)
        scale = products * _inverse(_sum(codes.square_()))
        return -scale * products, scale

    best = _best(map(fitted, _SYMMETRIC_STRETCHES))
    levels, step = _in_steps(best, _extreme(best, 1), -128, 127)
    codes = (values * _inverse(levels * step)).round_().clamp_(-32, 31)
    stored = (codes + 32).to(torch.uint8)
    low_bits, high_bits = (stored & 15).reshape(-1, 2, 2, 64), (stored >> 4).reshape(-1, 2, 4, 32)
    return _joined(_packed(low_bits, 2, 4), _packed(high_bits, 2, 2), levels, step.half()), codes.mul_(levels * step)


class BlockType(NamedTuple):
    elements: int
    nbytes: int
    encoder: Callable[[Tensor], tuple[Tensor, Tensor]]


BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34, _q8_0),
    "Q6_K": BlockType(256, 210, _q6_k),
    "Q5_K": BlockType(256, 176, partial(_affine, bits=5)),
    "Q4_K": BlockType(256, 144, partial(_affine, bits=4)),
}


def encode(weight: Tensor, name: str) -> tuple[Tensor, float, float]:
    """A matrix as rows of blocks, with their squared error and its squared norm."""
    kind, stored, sums = BLOCK_TYPES[name], [], []
    for (rows,) in slabs(weight):
        data, kept = kind.encoder(rows.reshape(-1, kind.elements))
        stored.append(data.reshape(len(rows), -1))
        sums.append(torch.stack([kept.reshape(rows.shape).sub_(rows).square_().sum(), rows.square().sum()]))
    lost, whole = torch.stack(sums).cpu().double().sum(0).tolist()
    if not math.isfinite(lost):
        raise ArithmeticError(f"the values are too large for {name}, whose scales are fp16; exclude this layer")
    return torch.cat(stored), lost, whole
