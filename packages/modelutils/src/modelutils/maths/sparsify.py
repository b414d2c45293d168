"""The steps of DARE and TIES, shared by model merges and LoRA merges."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from modelutils.maths.slabs import Matrix, slabs

# Masks are floats of 0 and 1, made in place by `ge_` and its kin: PyTorch is several times slower with booleans.

_DRAWS_PER_THREAD = 1 << 18  # fewer would not pay for waking it
_THREADS = min(8, os.cpu_count() or 1)
_drawers = ThreadPoolExecutor(_THREADS, "modelutils-noise")
_SAMPLE = 1 << 15


class Noise:
    """Uniform numbers in [0, 1). Each layer has a stream of its own, the same on every device and for any slabs."""

    def __init__(self, seed: int, name: str) -> None:
        self._seed = np.random.SeedSequence([seed, *name.encode()])
        self._drawn = 0

    def __call__(self, like: Tensor) -> Tensor:
        """The next numbers, in a new tensor."""
        drawn = torch.empty(like.shape, dtype=torch.float32)
        numbers = drawn.view(-1).numpy()
        threads = min(numbers.size // _DRAWS_PER_THREAD, _THREADS)
        if threads < 2:
            self._fill(numbers, 0)
        else:
            starts = range(0, numbers.size, step := -(-numbers.size // threads))
            list(_drawers.map(lambda start: self._fill(numbers[start : start + step], start), starts))
        self._drawn += numbers.size
        return drawn.to(like.device)

    def _fill(self, numbers: np.ndarray, offset: int) -> None:
        steps, odd = divmod(self._drawn + offset, 2)  # a step of the generator gives two numbers
        generator = np.random.Generator(np.random.PCG64(self._seed).advance(steps))
        generator.random(odd, np.float32)
        generator.random(dtype=np.float32, out=numbers)


def drop(delta: Tensor, rate: float, noise: Noise) -> Tensor:
    """Zeroes entries at random, and scales the others so that the expectation stays."""
    if rate >= 1:
        return torch.zeros_like(delta)
    return noise(delta).ge_(rate).mul_(delta).div_(1 - rate) if rate > 0 else delta


def mix(share: Tensor, smoothness: float, noise: Noise) -> Tensor:
    """From a random mask with these probabilities (smoothness 0) to the probabilities themselves (1)."""
    return share if smoothness == 1 else noise(share).lt_(share).lerp_(share, smoothness)


def soft_drop(delta: Tensor, peak: float, power: float, floor: float, smoothness: float, noise: Noise) -> Tensor:
    """Keeps large entries more often than small ones, without rescaling."""
    return mix(delta.abs().div_(peak).pow_(max(power, 0.001)).clamp_(floor, 1), smoothness, noise).mul_(delta)


def peak_of(function: Callable[..., Tensor], *tensors: Matrix) -> float:
    """The largest magnitude that `function` gives, or 1 if all are zero, so that it can divide."""
    return torch.stack([function(*parts).abs().amax() for parts in slabs(*tensors)]).amax().item() or 1.0


def trim_threshold(share: float, delta: Tensor) -> float:
    """The magnitude below which the smallest `share` of the entries lies, exactly.

    A sample brackets it, and one pass on the tensor's device collects the few entries in between (Floyd and Rivest).
    """
    if share <= 0:
        return 0.0
    count, entries = delta.numel(), delta.reshape(-1, 1)
    index = min(max(1, math.floor(share * count)), count) - 1
    if count > 4 * _SAMPLE:
        places = torch.from_numpy(np.random.default_rng(0).integers(count, size=_SAMPLE)).to(delta.device)
        sample = _sorted(entries.index_select(0, places).abs_())
        middle, margin = index * _SAMPLE // count, 2 * math.isqrt(_SAMPLE)  # four standard deviations
        low = float(sample[middle - margin]) if middle >= margin else 0.0
        high = float(sample[middle + margin]) if middle + margin < _SAMPLE else math.inf
        counts, found = [], []
        for (slab,) in slabs(entries):
            sizes = slab.flatten().abs()
            above, under = sizes.clone().gt_(low), sizes.clone().lt_(high)
            reaching = [above.sum(), sizes.clone().ge_(low).sum(), sizes.clone().gt_(high).sum()]
            counts.append(torch.stack(reaching))
            found.append(sizes[above.mul_(under).bool()])
        up_to_low, below_low, up_to_high = (count - torch.stack(counts).cpu().long().sum(0)).tolist()
        if below_low <= index < up_to_low:
            return low
        if up_to_low <= index < up_to_high:
            between = _sorted(torch.cat(found))
            return float(between[index - up_to_low]) if index - up_to_low < len(between) else high
    return float(_sorted(entries.abs())[index])


def _sorted(values: Tensor) -> np.ndarray:
    array = values.cpu().numpy().reshape(-1)
    array.sort()  # many times faster than PyTorch's, and than a selection among many equal values
    return array


def trim(delta: Tensor, threshold: float) -> Tensor:
    return delta.abs().ge_(threshold).mul_(delta)


def elect(deltas: Iterable[Tensor]) -> Tensor:
    """TIES: for each entry, the mean of the values that have the sign of their sum."""
    first, *others = deltas
    if not others:
        return first
    sign = sum(others, first).sign_()
    agreeing = [(delta * sign).clamp_min_(0) for delta in (first, *others)]
    size = sum(agreeing[1:], agreeing[0])
    votes = [part.sign_() for part in agreeing]
    return size.mul_(sign).div_(sum(votes[1:], votes[0]).clamp_min_(1))
