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
    """Over the entries that are finite in both tensors, except `entries`."""

    peak: float = 0.0
    entries: float = 0.0
    finite: float = 0.0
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
        return sum((_slab_sums(a.flatten(), b.flatten()) for a, b in slabs(first, second) if a.numel()), Sums())

    def figures(self) -> Figures:
        count, norm_a, norm_b = self.finite, math.sqrt(self.aa), math.sqrt(self.bb)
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
            "finite": _ratio(count, self.entries),
        }


def _slab_sums(a: Tensor, b: Tensor) -> Sums:
    entries, gap = a.numel(), (a - b).abs_()
    if not math.isfinite(peak := gap.amax().item()):
        finite = gap.isfinite()
        if not finite.any():
            return Sums(entries=entries)
        return _slab_sums(a[finite], b[finite]) + Sums(entries=entries - int(finite.sum()))
    parts = [gap.sign(), (a.sign() - b.sign()).abs_().sign_(), gap, gap.square(), a, b, a * a, b * b, a * b]
    unequal, opposed, *sums = torch.stack([part.sum() for part in parts]).tolist()
    return Sums(peak, entries, entries, entries - unequal, entries - opposed, *sums)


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
