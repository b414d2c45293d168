"""Rounding to fp8 and int8."""

import torch
from torch import Tensor

from modelutils.maths.slabs import slabwise, totals
from modelutils.maths.sparsify import Noise


def largest(dtype: torch.dtype) -> float:
    return 127 if dtype == torch.int8 else torch.finfo(dtype).max


def per_row(scale: Tensor) -> Tensor:
    """A scale for the whole tensor or for each row, shaped to broadcast."""
    return scale.reshape(()) if scale.numel() == 1 else scale.reshape(-1, 1)


def scale_for(weight: Tensor, dtype: torch.dtype, by_row: bool) -> Tensor:
    """The smallest scale under which nothing is clipped."""
    axes = (1,) if by_row else tuple(range(weight.ndim))
    peak = torch.maximum(weight.amax(axes, by_row), -weight.amin(axes, by_row)).float()
    return (peak / largest(dtype)).clamp_min(torch.finfo(torch.float32).smallest_normal)


def encode(
    weight: Tensor, dtype: torch.dtype, scale: Tensor, noise: Noise | None = None
) -> tuple[Tensor, float, float]:
    """The stored values under this scale, their squared error, and the weight's squared norm."""
    scale = scale.expand(len(weight), *[1] * (weight.ndim - 1))
    stored = slabwise(lambda values, scale: _round(values / scale, dtype, noise), weight, scale, dtype=dtype)
    lost, whole = totals(lambda x, kept, scale: ((x - kept * scale).square_(), x.square()), weight, stored, scale)
    return stored, lost, whole


def _round(values: Tensor, dtype: torch.dtype, noise: Noise | None = None) -> Tensor:
    """Rounds to the nearest value of `dtype` or, given noise, stochastically.

    A LoRA often moves a weight by less than half a step. Rounding to nearest would erase it; stochastic rounding
    keeps it on average.
    """
    values = values.clamp(-largest(dtype), largest(dtype))
    if noise is None:
        return (values.round() if dtype == torch.int8 else values).to(dtype)
    step: Tensor | float = 1.0
    if dtype != torch.int8:
        info = torch.finfo(dtype)
        step = values.abs().clamp_min(info.smallest_normal).log2().floor().exp2() * info.eps
    steps = values / step
    below = steps.floor()
    return ((below + (noise(values) < steps - below)) * step).to(dtype)
