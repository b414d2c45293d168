"""Combining the changes that several LoRAs make to one weight. Each is a matrix, or the factors of one."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from modelutils.maths.slabs import LowRank, Matrix, energy, slabs, slabwise
from modelutils.maths.sparsify import elect, trim, trim_threshold

Thinning = Callable[[], Callable[[Tensor], Tensor]]  # each call starts the same random mask afresh
_EPSILON = torch.finfo(torch.float32).eps
LODESTONE_MODES = ("slotnorm-normmatch", "sum", "mean", "slotnorm", "normmatch")


def add(deltas: Sequence[Matrix]) -> Matrix:
    """The exact sum. Factors are concatenated, so their ranks add."""
    if len(deltas) == 1:
        return deltas[0]
    pairs = [delta for delta in deltas if isinstance(delta, LowRank)]
    if len(pairs) == len(deltas):
        return LowRank(torch.cat([pair.up for pair in pairs], 1), torch.cat([pair.down for pair in pairs]))
    return slabwise(lambda first, *others: sum(others, first), *deltas)


def dare(deltas: Sequence[Matrix], thinnings: Sequence[Thinning]) -> Tensor:
    masks = [start() for start in thinnings]
    return slabwise(
        lambda *parts: torch.stack([mask(part) for mask, part in zip(masks, parts, strict=True)]).sum(0), *deltas
    )


def ties(deltas: Sequence[Matrix], thinnings: Sequence[Thinning], share: float) -> Tensor:
    """Thins, trims the smallest `share` of each delta, and elects. Only one delta at a time is ever dense."""
    limits = [trim_threshold(share, start(), delta) for start, delta in zip(thinnings, deltas, strict=True)]
    steps = [(start(), partial(trim, threshold=limit)) for start, limit in zip(thinnings, limits, strict=True)]
    return slabwise(
        lambda *parts: elect(cut(thin(part)) for (thin, cut), part in zip(steps, parts, strict=True)), *deltas
    )


def lodestone(deltas: Sequence[Matrix], mode: str) -> Tensor:
    """Sums or averages; `slotnorm` first brings each input, and `normmatch` then the result, to the median norm."""
    norms = [math.sqrt(energy(delta)) for delta in deltas]
    goal = statistics.median(norms)
    weights = [goal / norm if norm and "slotnorm" in mode else 1.0 for norm in norms]
    result = slabwise(lambda *parts: torch.stack(list(map(torch.mul, parts, weights))).sum(0), *deltas)
    if "normmatch" in mode:
        return result.mul_(goal / (math.sqrt(energy(result)) or 1.0))
    return result if mode == "sum" else result.div_(len(deltas))


def row_norms(weight: Tensor) -> Tensor:
    """Shaped to broadcast over the weight."""
    return weight.reshape(len(weight), -1).norm(dim=1).reshape(-1, *[1] * (weight.ndim - 1))


def dora(weight: Tensor, delta: Tensor, magnitude: Tensor) -> Tensor:
    """The weight under a DoRA, as ComfyUI computes it: by output rows, the norms are those of the unpatched weight."""
    moved = weight + delta
    by_row = len(magnitude) == len(weight)
    norms = row_norms(weight) if by_row else row_norms(moved.transpose(0, 1)).transpose(0, 1)
    return moved.mul_(magnitude.reshape(norms.shape) / (norms + _EPSILON))


def dora_lengths(tuned: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """The magnitudes of a DoRA that turns `base` into `tuned`, and the factor by which `dora` then scales each row."""
    lengths, norms = (torch.cat([row_norms(rows) for (rows,) in slabs(weight)]) for weight in (tuned, base))
    return lengths, (lengths + 1e-30) / (norms + _EPSILON)
