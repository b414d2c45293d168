"""Operators that choose an input position for each output position, one dimension at a time.

The choices are PyTorch's own: each operator is run on the CPU, while planning, over the positions of one dimension.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.core.plan import Plan
from ...kernels.core.view import View
from ...kernels.indexing.picks import Selection, along, gather
from ..private import Operator
from ..registry import aten, plans
from .layout import image_like, tile
from .overloads import plans_each
from .rehearsal import rehearse, require

NEAREST = [f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]


def _line(size: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.arange(size, dtype=dtype, device="cpu").view(1, 1, size)


def one_dimension(
    operator: Operator, rank: int, rows: Tensor, length: int, scale: float | None, *modes: bool
) -> Tensor:
    """Resizes each row with an operator for images of any rank, whose shortcuts differ from rank to rank."""
    images = rows.view(1, len(rows), *[1] * (rank - 1), -1)
    return rehearse(operator, images, (*[1] * (rank - 1), length), *modes, *[None] * (rank - 1), scale)[0]


def _remap(plan: Plan, out: View, source: View, choices: dict[int, Tensor]) -> View:
    def repeats_each(dim: int, times: int) -> bool:
        return choices[dim].flatten().equal(_line(source.shape[dim], choices[dim].dtype).repeat_interleave(times))

    if not out.count or all(repeats_each(dim, out.shape[dim] // source.shape[dim]) for dim in choices):
        return tile(plan, out, source, interleave=True)
    tables = {dim: along(plan.table(chosen.flatten().int()), dim, out.rank) for dim, chosen in choices.items()}
    return gather(plan, out, Selection.along(source, tables, out.shape, pads=True))


def nearest_choices(
    operator: Operator, dtype: torch.dtype, shape: Sequence[int], size: list[int], *scales: float | None
) -> dict[int, Tensor]:
    require(len(shape) == len(size) + 2 and max(shape[2:]) <= 1 << 24)  # fp32 holds every position
    dtype = torch.float64 if dtype == torch.float64 else torch.float32
    return {
        dim: one_dimension(operator, len(size), _line(shape[dim], dtype)[0], length, scale)
        for dim, (length, scale) in enumerate(zip(size, [*scales, None, None, None], strict=False), 2)
    }


@plans_each(*NEAREST)
def nearest(operator: Operator, plan: Plan, source: View, size: list[int], *scales: float | None) -> View:
    rehearse(operator, source, [min(length, 2) for length in size])
    choices = nearest_choices(operator, source.dtype, source.shape, size, *scales)
    return _remap(plan, image_like(plan, source, (*source.shape[:2], *size)), source, choices)


@plans_each(*(f"{name}_pad{rank}d" for name in ("reflection", "replication") for rank in (1, 2, 3)))
def mirrored_pad(operator: Operator, plan: Plan, source: View, padding: list[int]) -> View:
    rehearse(operator, source, [0] * len(padding))
    pad = aten.reflection_pad1d if "reflection" in operator.name() else aten.replication_pad1d
    dims = zip(reversed(range(source.rank)), padding[::2], padding[1::2], strict=False)
    choices = {dim: rehearse(pad, _line(source.shape[dim]), margins) for dim, *margins in dims}
    shape = [choices[dim].numel() if dim in choices else size for dim, size in enumerate(source.shape)]
    return _remap(plan, image_like(plan, source, shape), source, choices)


@plans(aten.flip.default)
def flip(plan: Plan, source: View, dims: Sequence[int]) -> View:
    rehearse(torch.flip, source, dims)
    choices = {source.dim(dim): _line(source.shape[dim]).flip(2) for dim in dims if source.rank}
    return _remap(plan, plan.empty_like(source, order=source.order), source, choices)
