"""Combining the changes that several LoRAs make to one weight. Each is a matrix, or the factors of one."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from modelutils.maths.slabs import LowRank, Matrix, energy, slabwise
from modelutils.maths.sparsify import elect, trim, trim_threshold

Thinning = Callable[[], Callable[[Tensor], Tensor]]  # each call starts the same random mask afresh


def _sum(parts: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, parts)


def add(deltas: Sequence[Matrix]) -> Matrix:
    """The exact sum. Factors are concatenated, so their ranks add."""
    if len(deltas) == 1:
        return deltas[0]
    pairs = [delta for delta in deltas if isinstance(delta, LowRank)]
    if len(pairs) == len(deltas):
        return LowRank(torch.cat([pair.up for pair in pairs], 1), torch.cat([pair.down for pair in pairs]))
    return slabwise(lambda *parts: _sum(parts), *deltas)


def dare(deltas: Sequence[Matrix], thinnings: Sequence[Thinning]) -> Tensor:
    masks = [start() for start in thinnings]
    return slabwise(lambda *parts: _sum(mask(part) for mask, part in zip(masks, parts, strict=True)), *deltas)


def ties(deltas: Sequence[Matrix], thinnings: Sequence[Thinning], share: float) -> Tensor:
    """Thins, trims the smallest `share` of each delta, and elects. Only one delta at a time is ever dense."""
    limits = [trim_threshold(share, slabwise(start(), delta)) for start, delta in zip(thinnings, deltas, strict=True)]
    steps = [(start(), partial(trim, threshold=limit)) for start, limit in zip(thinnings, limits, strict=True)]
    return slabwise(
        lambda *parts: elect(cut(thin(part)) for (thin, cut), part in zip(steps, parts, strict=True)), *deltas
    )


def lodestone(deltas: Sequence[Matrix], mode: str) -> Tensor:
    """Sums or averages; `slotnorm` first brings each input, and `normmatch` then the result, to the median norm."""
    norms = [math.sqrt(energy(delta)) for delta in deltas]
    goal = statistics.median(norms)
    weights = [goal / norm if norm and "slotnorm" in mode else 1.0 for norm in norms]
    result = slabwise(lambda *parts: _sum(map(torch.mul, parts, weights)), *deltas)
    if "normmatch" in mode:
        return result.mul_(goal / (math.sqrt(energy(result)) or 1.0))
    return result if mode == "sum" else result.div_(len(deltas))
