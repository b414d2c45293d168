"""How alike two tensors are. The sums behind the figures add up, so blocks and whole models need no second pass."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from modelutils.maths import cwb
from modelutils.maths.slabs import Matrix, slabs

Figures = dict[str, float | None]  # None where a figure is undefined


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


@dataclass(frozen=True)
class Sums:
    peak: float = 0.0
    entries: float = 0.0
    equal: float = 0.0
    same_sign: float = 0.0
    absolute: float = 0.0
    squared: float = 0.0
    a: float = 0.0
    b: float = 0.0
    aa: float = 0.0
    bb: float = 0.0
    ab: float = 0.0

    def __add__(self, other: "Sums") -> "Sums":
        (_, *ours), (_, *theirs) = vars(self).values(), vars(other).values()
        return Sums(max(self.peak, other.peak), *map(sum, zip(ours, theirs, strict=True)))

    @staticmethod
    def of(first: Matrix, second: Matrix) -> "Sums":
        if not (entries := math.prod(first.shape)):
            return Sums()
        parts = torch.stack([_slab_sums(a, b) for a, b in slabs(first, second)]).cpu().double()
        _, unequal, opposed, *sums = parts.sum(0).tolist()
        if not math.isfinite(sum(sums)):
            raise ArithmeticError("the values are too large to compare")
        return Sums(parts[:, 0].max().item(), entries, entries - unequal, entries - opposed, *sums)

    def figures(self) -> Figures:
        count, norm_a, norm_b = self.entries, math.sqrt(self.aa), math.sqrt(self.bb)
        spread = max(count * self.aa - self.a**2, 0) * max(count * self.bb - self.b**2, 0)
        return {
            "relative L2": _ratio(math.sqrt(self.squared), (norm_a + norm_b) / 2),
            "cosine": _ratio(self.ab, norm_a * norm_b),
            "Pearson": _ratio(count * self.ab - self.a * self.b, math.sqrt(spread)),
            "MAE": _ratio(self.absolute, count),
            "MSE": _ratio(self.squared, count),
            "RMSE": _ratio(math.sqrt(self.squared), math.sqrt(count)),
            "max difference": self.peak if count else None,
            "equal": _ratio(self.equal, count),
            "same sign": _ratio(self.same_sign, count),
            "norm B/A": _ratio(norm_b, norm_a),
        }


def _slab_sums(a: Tensor, b: Tensor) -> Tensor:
    """The largest difference, then the sums. Each term is let go before the next is made, so the cache holds them."""
    gap = (a - b).abs_()
    counts = gap.sign().sum(), a.sign().sub_(b.sign()).abs_().sign_().sum()
    products = [(x * y).sum() for x, y in ((a, a), (b, b), (a, b))]
    return torch.stack([gap.amax(), *counts, gap.sum(), gap.square().sum(), a.sum(), b.sum(), *products])


def row_figures(first: Matrix, second: Matrix) -> Figures:
    """What CWB would see: the cosines between matching rows, and between each row and either consensus."""
    runs = []
    for a, b in slabs(first, second):
        a, b = a.flatten(1), b.flatten(1)
        pairs = [(a, b), *((row, centre) for centre in ((a + b) / 2, a.minimum(b)) for row in (a, b))]
        runs.append(torch.stack([(cwb.unit(x) * cwb.unit(y)).sum(1) for x, y in pairs]).cpu())
    cosines = torch.cat(runs, 1)
    names = ("row cosine", "A to mean", "B to mean", "A to median", "B to median")
    extremes = {"row cosine min": cosines[0].min().item(), "row cosine max": cosines[0].max().item()}
    return {**dict(zip(names, cosines.mean(1).tolist(), strict=True)), **extremes}


def match_figures(first: list[Tensor], second: list[Tensor]) -> Figures:
    """How well CWB could pair their components, with no threshold."""
    scores = cwb.similarity(first, second)[0]
    return {"match score": scores[cwb.match(scores, -math.inf, 0)].mean().item()}
