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

_DRAWS_AT_ONCE = 1 << 18  # fewer would not pay for waking a thread, and more would leave its cache
_drawers = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "modelutils-noise")
_SAMPLE = 1 << 15
_SCATTER = 2654435761  # a prime, whose multiples fall on all rows and columns alike


class Noise:
    """Uniform numbers in [0, 1). Each layer has a stream of its own, the same on every device and for any slabs."""

    def __init__(self, seed: int, name: str) -> None:
        self._seed = np.random.SeedSequence([seed, *name.encode()])
        self._drawn = 0

    def __call__(self, like: Tensor) -> Tensor:
        """The next numbers, in a new tensor."""
        return self._draw(
            like, torch.float32, lambda bits, out: np.multiply(bits >> 8, 2.0**-24, out, dtype=np.float32)
        )

    def at_least(self, bound: float, like: Tensor) -> Tensor:
        """A mask of where the next numbers reach the bound. It travels to a GPU as bytes."""
        least = math.ceil(float(np.float32(bound)) * 2**24) << 8
        dtype = torch.float32 if like.is_cpu else torch.bool
        return self._draw(like, dtype, lambda bits, out: np.greater_equal(bits, least, out)).float()

    def _draw(self, like: Tensor, dtype: torch.dtype, convert: Callable[[np.ndarray, np.ndarray], object]) -> Tensor:
        """A number is the top 24 of 32 bits, as in NumPy. `convert` stores what is wanted of a run of those."""
        drawn = torch.empty(like.shape, dtype=dtype)
        flat, first = drawn.view(-1).numpy(), self._drawn

        def fill(start: int) -> None:
            out = flat[start : start + _DRAWS_AT_ONCE]
            steps, odd = divmod(first + start, 2)  # a step of the generator gives two numbers
            words = np.random.PCG64(self._seed).advance(steps).random_raw(len(out) // 2 + 1)
            convert(words.view(np.uint32)[odd : odd + len(out)], out)

        starts = range(0, flat.size, _DRAWS_AT_ONCE)
        list((_drawers.map if len(starts) > 1 else map)(fill, starts))
        self._drawn += flat.size
        return drawn.to(like.device)


def drop(delta: Tensor, rate: float, noise: Noise) -> Tensor:
    """Zeroes entries at random, and scales the others so that the expectation stays."""
    if rate >= 1:
        return torch.zeros_like(delta)
    return noise.at_least(rate, delta).mul_(delta).div_(1 - rate) if rate > 0 else delta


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
        places = torch.arange(_SAMPLE, device=delta.device).mul_(_SCATTER).remainder_(count)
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
        fetched = torch.cat([*counts, *found]).cpu()  # each trip to a GPU waits for it
        reached, between = fetched.tensor_split([3 * len(counts)])
        up_to_low, below_low, up_to_high = (count - reached.view(-1, 3).long().sum(0)).tolist()
        if below_low <= index < up_to_low:
            return low
        if up_to_low <= index < up_to_high:
            return float(_sorted(between)[index - up_to_low]) if index - up_to_low < len(between) else high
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
