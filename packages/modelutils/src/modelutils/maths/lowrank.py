"""Truncated singular value decompositions, and the rules that choose where to truncate.

The large products run on the tensors' device; the thin factorisations between them run on the CPU.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from modelutils.maths.slabs import LowRank, Matrix, energy, total

_POWER_ITERATIONS = 2


def _scaled(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp_min(1e-300)


def _first_reaching(sums: Tensor, goal: Tensor | float) -> int:
    return int((sums < goal).sum()) + 1


def _knee(curve: Tensor) -> int:
    """Where a rising curve is farthest from the chord between its ends."""
    return int((_scaled(curve) - torch.linspace(0, 1, len(curve))).abs().argmax()) + 1


# (singular values up to the cap, target, squared norm of the whole matrix) -> rank
RULES: dict[str, Callable[[Tensor, float, float], int]] = {
    "fixed": lambda values, target, whole: len(values),
    "ratio": lambda values, target, whole: int((values > values[0] / target).sum()),
    "cumulative": lambda values, target, whole: _first_reaching(values.cumsum(0), target * values.cumsum(0)[-1]),
    "frobenius": lambda values, target, whole: _first_reaching(values.square().cumsum(0), target**2 * whole),
    "knee": lambda values, target, whole: _knee(-values),
    "cumulative-knee": lambda values, target, whole: _knee(values.cumsum(0)),
}
RULES["quantile"] = RULES["cumulative"]


@dataclass(frozen=True)
class Truncation:
    cap: int
    rule: str = "fixed"
    target: float = 0.0
    least: int = 1

    def rank(self, values: Tensor, whole: float) -> int:
        values = values[: self.cap].double()
        chosen = RULES[self.rule](values, self.target, whole) if values[0] >= 1e-6 else 0
        return min(max(chosen, self.least), len(values))


def factorise(matrix: Matrix, truncation: Truncation) -> tuple[LowRank, float, float]:
    """The best approximation as (U S, Vh), with its squared error and the matrix's squared norm.

    A matrix given as factors is never multiplied out.
    """
    if isinstance(matrix, LowRank):
        _require_finite(energy(matrix.up) + energy(matrix.down))
        (left, of_up), (right, of_down) = torch.linalg.qr(matrix.up.cpu()), torch.linalg.qr(matrix.down.cpu().T)
        u, values, vh = torch.linalg.svd(of_up @ of_down.T, full_matrices=False)
        squares = values.double().square()
        whole = float(squares.cumsum(0)[-1])
        rank = truncation.rank(values, whole)
        up, down = left.to(matrix.device) @ (u * values)[:, :rank].to(matrix.device), vh[:rank] @ right.T
        return LowRank(up, down.to(matrix.device)), float(squares[rank:].sum()), whole
    whole = _require_finite(energy(matrix))
    u, values, vh = _leading_svd(matrix, truncation.cap)
    rank = truncation.rank(values, whole)
    factors = LowRank((u[:, :rank] * values[:rank]).to(matrix.device), vh[:rank].to(matrix.device))
    return factors, total(lambda exact, kept: (exact - kept).square_(), matrix, factors), whole


def _require_finite(value: float) -> float:
    if not math.isfinite(value):
        raise ArithmeticError("the values include NaN or infinity; exclude this layer or repair the file")
    return value


def _leading_svd(matrix: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """At least `count` leading singular triplets, by randomised subspace iteration (Halko et al., 2011)."""
    probes = count + max(10, count // 4)
    if 2 * probes > min(matrix.shape):
        return torch.linalg.svd(matrix.cpu(), full_matrices=False)
    if matrix.shape[0] > matrix.shape[1]:  # orthonormalise on the short side
        v, values, uh = _leading_svd(matrix.T, count)
        return uh.T, values, v.T
    basis = torch.randn(len(matrix), probes, generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_ITERATIONS + 1):
        rows = basis.to(matrix.device).T @ matrix
        rows /= rows.norm(dim=1, keepdim=True).clamp_min(1e-30)
        basis = torch.linalg.qr((matrix @ rows.T).cpu()).Q
    v, values, uh = torch.linalg.svd((basis.to(matrix.device).T @ matrix).cpu().T, full_matrices=False)
    return basis @ uh.T, values, v.T
