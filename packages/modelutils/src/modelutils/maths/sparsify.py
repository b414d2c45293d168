"""The steps of DARE and TIES, shared by model merges and LoRA merges."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from modelutils.maths.slabs import Matrix, slabs, slabwise

Noise = Callable[[Tensor], Tensor]  # uniform numbers in [0, 1), shaped like its argument


def noise(seed: int, name: str) -> Noise:
    """A stream of its own for each layer, the same on every device and in any order of layers."""
    generator = np.random.default_rng([seed, *name.encode()])
    return lambda like: torch.as_tensor(generator.random(like.shape, np.float32)).to(like.device)


def drop(delta: Tensor, rate: float, noise: Noise) -> Tensor:
    """Zeroes entries at random, and scales the others so that the expectation stays."""
    if rate >= 1:
        return torch.zeros_like(delta)
    return delta * (noise(delta) >= rate) / (1 - rate) if rate > 0 else delta


def mix(share: Tensor, smoothness: float, noise: Noise) -> Tensor:
    """From a random mask with these probabilities (smoothness 0) to the probabilities themselves (1)."""
    return torch.lerp((noise(share) < share).float(), share, smoothness)


def soft_drop(delta: Tensor, peak: float, power: float, floor: float, smoothness: float, noise: Noise) -> Tensor:
    """Keeps large entries more often than small ones, without rescaling."""
    return delta * mix((delta.abs() / peak).pow(max(power, 0.001)).clamp(floor, 1), smoothness, noise)


def peak_of(function: Callable[..., Tensor], *tensors: Matrix) -> float:
    """The largest magnitude that `function` gives, or 1 if all are zero, so that it can divide."""
    return max(function(*parts).abs().amax().item() for parts in slabs(*tensors)) or 1.0


def trim_threshold(share: float, function: Callable[..., Tensor], *tensors: Matrix) -> float:
    """The magnitude below which the smallest `share` of what `function` gives lies."""
    if share <= 0:
        return 0.0
    sizes = slabwise(lambda *parts: function(*parts).abs(), *tensors).cpu().numpy().reshape(-1)
    index = min(max(1, math.floor(share * sizes.size)), sizes.size) - 1
    sizes.partition(index)  # in place; torch.kthvalue would take three more copies
    return float(sizes[index])


def trim(delta: Tensor, threshold: float) -> Tensor:
    return delta * (delta.abs() >= threshold)


def elect(deltas: Iterable[Tensor]) -> Tensor:
    """TIES: for each entry, the mean of the values that have the sign of their sum."""
    stack = torch.stack(list(deltas))
    agree = stack * stack.sum(0).sign() > 0
    return (stack * agree).sum(0) / agree.float().sum(0).clamp_min(1)
