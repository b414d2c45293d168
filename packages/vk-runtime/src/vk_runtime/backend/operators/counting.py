"""Histograms, as scatters. As on CUDA, a range that the caller has not given is read back from the GPU."""

import math

import torch
from torch import Tensor

from ..registry import aten, implements
from .rehearsal import require

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _count(bins: Tensor, size: int) -> Tensor:
    return bins.new_zeros(size).scatter_add_(0, bins, bins.new_ones(()).expand(bins.shape))


@implements(aten.bincount.default)
def bincount(values: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    require(values.dim() == 1 and minlength >= 0)
    if not len(values):
        return values.new_zeros(minlength, dtype=torch.int64)
    require(values.dtype in _INTEGERS and (weights is None or weights.shape == values.shape))
    least, most = torch.stack(values.aminmax()).tolist()
    require(least >= 0 and most < torch.iinfo(torch.int64).max)
    size = max(most + 1, minlength)
    if weights is None:
        return _count(values.long(), size)
    weights = weights if weights.dtype == torch.float32 else weights.double()
    return weights.new_zeros(size).scatter_add_(0, values.long(), weights)


@implements(aten.histc.default)
def histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    require(values.is_floating_point() and bins > 0)
    if min == max and values.numel():
        min, max = torch.stack(values.aminmax()).tolist()
    if min == max:
        min, max = min - 1, max + 1
    require(min < max and math.isfinite(max - min))
    x = values.flatten().to(torch.promote_types(values.dtype, torch.float32))
    low, high = torch.tensor([min, max], dtype=x.dtype, device="cpu")
    places = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return _count(places.where((x >= low) & (x <= high), bins), bins + 1)[:bins].to(values.dtype)
