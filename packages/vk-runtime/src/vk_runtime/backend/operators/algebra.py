"""Small linear algebra: matrix products in dtypes that the GEMM lacks, and the systems that samplers solve."""

import torch
from torch import Tensor

from ...kernels.core.plan import Plan
from ...kernels.core.view import Unsupported, View
from ...kernels.reduction.reduce import SUM, reduce
from ..registry import aten, implements
from .rehearsal import require

_LARGEST_SYSTEM = 16  # each unknown costs a dozen launches


def plain_product(plan: Plan, left: View, right: View) -> View:
    """[..., M, K] by [..., K, N] in float64 or integers, as a reduction."""
    if left.dtype != right.dtype or left.dtype == torch.bool or left.dtype.is_complex or "float8" in str(left.dtype):
        raise Unsupported(f"no kernel for {left.dtype}")
    terms = left.unsqueeze(-1).expand((*left.shape, right.shape[-1]))
    sums = reduce(plan, terms, [left.rank - 1], SUM, term="x * y", other=right.unsqueeze(-3)).select(-2, 0)
    return plan.elementwise(plan.empty(sums.shape, left.dtype), sums)


@implements(aten.linalg_solve.default)
def solve(matrix: Tensor, target: Tensor, *, left: bool = True) -> Tensor:
    """Gauss-Jordan elimination with partial pivoting, in float64."""
    require(matrix.dtype == target.dtype and matrix.dtype in (torch.float32, torch.float64))
    require(matrix.dim() == 2 and target.dim() in (1, 2) and matrix.shape == (len(target),) * 2)
    size = len(matrix)
    if not left or not target.numel() or size > _LARGEST_SYSTEM:
        raise Unsupported("not a small system")
    rows = torch.cat([matrix, target.reshape(size, -1)], 1).double()
    numbers = torch.arange(size, device=rows.device)[:, None]
    for step in range(size):
        best = rows[:, step, None].abs().masked_fill(numbers < step, -1).argmax(0)
        pivot = rows.index_select(0, best)
        pivot = pivot / pivot[0, step]
        rows = torch.where(numbers == best, rows[step], rows)
        rows = torch.where(numbers == step, pivot, rows - rows[:, step, None] * pivot)
    if not rows.isfinite().all():
        raise Unsupported("a singular system")
    return rows[:, size:].reshape(target.shape).to(target.dtype, copy=True)


@implements(aten.linalg_inv.default)
def inverse(matrix: Tensor) -> Tensor:
    require(matrix.dim() == 2)
    return solve(matrix, torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device))
