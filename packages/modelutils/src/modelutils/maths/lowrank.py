"""Truncated singular value decompositions, and the rules that choose where to truncate.

The large products run on the tensors' device; the thin factorisations between them run on the CPU.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from modelutils.maths.slabs import LowRank, Matrix, energy, total

_POWER_ITERATIONS = 2
_WORST_CONDITION = 1e4  # up to which Cholesky QR in float64 gives columns as orthogonal as fp32 can tell
_CANCELLING = 1e-2  # a loss below this share of the whole is measured, not found by subtraction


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


def factorise(matrix: Matrix, truncation: Truncation, whole: float | None = None) -> tuple[LowRank, float, float]:
    """The best approximation as (U S, Vh) on the CPU, with its squared error and the matrix's squared norm.

    `whole` is that norm, if the caller has it. A matrix given as factors is never multiplied out.
    """
    if isinstance(matrix, LowRank):
        basis = _orthonormal(up := matrix.up.cpu())
        u, values, scaled_vh = _svd_within(basis, (basis.T @ up).to(matrix.device) @ matrix.down)
        tall, whole = False, float(values.square().cumsum(0)[-1])
    else:
        tall, whole = matrix.shape[0] > matrix.shape[1], energy(matrix) if whole is None else whole
        u, values, scaled_vh = _leading_svd(matrix.T if tall else matrix, truncation.cap)
    rank = truncation.rank(values, whole)
    u, kept, scaled_vh = u[:, :rank], values[:rank].float(), scaled_vh[:rank]
    factors = LowRank(scaled_vh.T, u.T) if tall else LowRank(u * kept, scaled_vh / kept.clamp_min(1e-30)[:, None])
    if isinstance(matrix, LowRank):
        return factors, float(values[rank:].square().sum()), whole
    if (lost := whole - float(values[:rank].square().sum())) < _CANCELLING * whole:
        lost = total(lambda exact, kept: (exact - kept).square_(), matrix, factors.to(matrix.device))
    return factors, lost, whole


def _leading_svd(wide: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """At least `count` leading singular triplets, by randomised subspace iteration (Halko et al., 2011)."""
    probes = count + max(10, count // 4)
    if 2 * probes > len(wide):
        return _svd_within(torch.eye(len(wide)), wide)
    basis = _probes(len(wide), probes)
    for _ in range(_POWER_ITERATIONS + 1):
        rows = basis.to(wide.device).T @ wide
        rows /= rows.norm(dim=1, keepdim=True).clamp_min(1e-30)
        basis = _orthonormal((wide @ rows.T).cpu())
    return _svd_within(basis, basis.to(wide.device).T @ wide)


@functools.lru_cache(1)
def _probes(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def _orthonormal(columns: Tensor) -> Tensor:
    """An orthonormal basis of their span. Cholesky QR is all products, and several times quicker than Householder's."""
    wide = columns.double()
    factor, failed = torch.linalg.cholesky_ex(wide.T @ wide, upper=True)
    if not failed:
        inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor), dtype=wide.dtype), upper=True)
        if (inverse * factor.norm(dim=0)[:, None]).norm() < _WORST_CONDITION:
            return (wide @ inverse).float()
    return torch.linalg.qr(columns).Q


def _svd_within(basis: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, S and S Vh of `basis @ rows`, for an orthonormal basis. A Gram matrix in float64 is as exact as fp32."""
    rows = rows.cpu()
    gram = torch.zeros(len(rows), len(rows), dtype=torch.float64)
    for part in rows.split(4096, 1):
        gram.addmm_(wide := part.double(), wide.T)
    if not gram.isfinite().all():
        raise ArithmeticError("the values are too large to factorise")
    squares, vectors = torch.linalg.eigh(gram)
    turn = vectors.flip(1).float()
    return basis @ turn, squares.flip(0).clamp_min(0).sqrt(), turn.T @ rows
