"""DoRA: a low-rank change to each row's direction, and a length for it."""

import torch
from torch import Tensor

from modelutils.maths.lowrank import Truncation, factorise
from modelutils.maths.slabs import LowRank, slabs, slabwise, total

_EPSILON = torch.finfo(torch.float32).eps
_LEAST_GAIN = 1e-4  # of the squared error, for another round to be worth it
_LEAST_STRETCH = 1e-3  # `up` is divided by it


def row_norms(weight: Tensor) -> Tensor:
    """Shaped to broadcast over the weight."""
    return weight.reshape(len(weight), -1).norm(dim=1).reshape(-1, *[1] * (weight.ndim - 1))


def comfyui_dora(weight: Tensor, delta: Tensor, magnitude: Tensor) -> Tensor:
    """The weight under a DoRA, as ComfyUI computes it: by output rows, the norms are those of the unpatched weight."""
    moved = weight + delta
    by_row = len(magnitude) == len(weight)
    norms = row_norms(weight) if by_row else row_norms(moved.transpose(0, 1)).transpose(0, 1)
    return moved.mul_(magnitude.reshape(norms.shape) / (norms + _EPSILON))


def peft_dora(weight: Tensor, delta: Tensor, magnitude: Tensor) -> Tensor:
    """As the paper and PEFT have it: each row of the patched weight takes its length from `magnitude`."""
    norms = row_norms(moved := weight + delta)
    return moved.mul_(magnitude.reshape(norms.shape) / norms.clamp_min(1e-30))


def fit_dora(tuned: Tensor, base: Tensor, truncation: Truncation, rounds: int) -> tuple[LowRank, Tensor, float]:
    """The factors and magnitudes by which `comfyui_dora` turns one matrix into another, and the squared error.

    Without `rounds` of learning, the magnitudes are the lengths of the tuned rows.
    """
    lengths, norms = (torch.cat([row_norms(rows) for (rows,) in slabs(weight)]) for weight in (tuned, base))
    stretch = (lengths + 1e-30) / (norms + _EPSILON)
    if rounds:
        factors, stretch, lost = _learn(tuned, base, stretch, truncation, rounds)
        return factors, stretch * (norms + _EPSILON), lost
    change = slabwise(lambda tuned, base, stretch: tuned / stretch - base, tuned, base, stretch)
    factors = factorise(change, truncation)[0].to(change.device)
    lost = total(lambda exact, kept, stretch: ((exact - kept) * stretch).square_(), change, factors, stretch)
    return factors, lengths, lost


def _learn(
    tuned: Tensor, base: Tensor, stretch: Tensor, truncation: Truncation, rounds: int
) -> tuple[LowRank, Tensor, float]:
    """Fits `stretch * (base + up @ down)`, with a free stretch for each row, by alternating least squares.

    Given the stretch, the best factors come from an SVD. Given `down`, each row's best stretch is a projection.
    """
    best = None
    for _ in range(rounds):
        rest = slabwise(lambda tuned, base, stretch: tuned - stretch * base, tuned, base, stretch)
        factors, lost, _ = factorise(rest, truncation)
        if best and lost >= best[2] * (1 - _LEAST_GAIN):
            break
        best, truncation = (factors.to(rest.device), stretch, lost), Truncation(len(factors.down))
        moved = stretch + _correction(rest, base, best[0])
        stretch = moved.where(moved.abs() > _LEAST_STRETCH, stretch)
        del rest
    assert best
    factors, stretch, lost = best
    return LowRank(factors.up / stretch, factors.down), stretch, lost


def _correction(rest: Tensor, base: Tensor, factors: LowRank) -> Tensor:
    """How much of each row of the base is left in the error. The orthonormal rows of `down` absorb their part."""
    corrections = []
    for exact, kept, rows in slabs(rest, factors, base):
        whole, absorbed = (part.square().sum(1, keepdim=True) for part in (rows, rows @ factors.down.T))
        room = (whole - absorbed).maximum(1e-3 * whole).clamp_min(1e-30)
        corrections.append(((exact - kept) * rows).sum(1, keepdim=True) / room)
    return torch.cat(corrections)
