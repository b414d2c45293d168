"""The gradients of interpolation, pooling and mirrored padding: each dimension's linear map, transposed."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...kernels.core.plan import Plan
from ...kernels.core.view import View
from ...kernels.indexing.window import Windows
from ..private import Operator
from ..registry import aten, implements
from . import remapping, windows
from .overloads import by_name, plans_each
from .rehearsal import require


def _transposed(forward: Windows, size: int) -> Windows:
    """For each of the `size` inputs, the run of outputs whose windows hold it, with its weight in each."""
    assert forward.weights is not None
    taps = torch.arange(int(forward.sizes.max()), device="cpu")
    outputs, tap = (taps < forward.sizes[:, None]).nonzero().unbind(1)
    inputs, zeros = forward.starts[outputs] + tap, torch.zeros(size, dtype=torch.int64, device="cpu")
    starts = zeros.scatter_reduce(0, inputs, outputs, "amin", include_self=False)
    sizes = zeros.scatter_reduce(0, inputs, outputs + 1, "amax") - starts
    weights = torch.zeros(size, max(int(sizes.max()), 1), dtype=torch.float64, device="cpu")
    weights[inputs, outputs - starts[inputs]] = forward.weights.expand(-1, max(len(taps), forward.weights.shape[1]))[
        outputs, tap
    ]
    return Windows(starts, sizes, weights)


def _backward(plan: Plan, grad: View, shape: Any, forward: dict[int, Windows]) -> View:
    require(grad.shape == tuple(len(forward[dim].starts) if dim in forward else size for dim, size in enumerate(shape)))
    return windows.weighted(plan, grad, {dim: _transposed(each, shape[dim]) for dim, each in forward.items()})


def _forward_of(operator: Operator) -> Operator:
    return getattr(aten, operator.overloadpacket.__name__.removesuffix("_backward")).default


@plans_each(*(f"{name}_backward" for name in windows.INTERPOLATIONS))
def interpolate(operator: Operator, plan: Plan, grad: View, size: list[int], shape: list[int], *settings: Any) -> View:
    forward = windows.interpolation_windows(_forward_of(operator), grad.dtype, shape, size, *settings)
    return _backward(plan, grad, shape, forward)


@plans_each(*(f"{name}_backward" for name in remapping.NEAREST))
def nearest(operator: Operator, plan: Plan, grad: View, size: list[int], shape: list[int], *scales: Any) -> View:
    forward = {}
    for dim, chosen in remapping.nearest_choices(_forward_of(operator), grad.dtype, shape, size, *scales).items():
        starts = chosen.flatten().long()
        forward[dim] = Windows(starts, torch.ones_like(starts), torch.ones_like(starts[:, None], dtype=torch.float64))
    return _backward(plan, grad, shape, forward)


@plans_each("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool(operator: Operator, plan: Plan, grad: View, image: View, *args: Any) -> View:
    forward = windows.pooling_windows(operator, image, by_name(operator, (grad, image, *args), {}))
    return _backward(plan, grad, image.shape, forward)


@plans_each("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool(operator: Operator, plan: Plan, grad: View, image: View) -> View:
    require(grad.count)
    size = grad.shape[-3 if "3d" in operator.name() else -2 :]
    return _backward(plan, grad, image.shape, windows.adaptive_windows(operator, image, size))


@implements(aten.max_pool2d_with_indices_backward.default)
def max_pool(grad: Tensor, image: Tensor, *settings: Any) -> Tensor:
    planes = image.new_zeros(image.shape).flatten(-2)
    return planes.scatter_add_(-1, settings[-1].flatten(-2), grad.flatten(-2)).view(image.shape)


def _mirrored_pad(mode: str, grad: Tensor, image: Tensor, padding: list[int]) -> Tensor:
    for dim, margins in zip(reversed(range(image.dim())), zip(padding[::2], padding[1::2], strict=True), strict=False):
        places = torch.arange(image.shape[dim], dtype=torch.int32, device=grad.device)
        origins = torch.nn.functional.pad(places[None], margins, mode)[0]
        grad = grad.new_zeros(*grad.shape[:dim], len(places), *grad.shape[dim + 1 :]).index_add_(dim, origins, grad)
    return grad


for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    _operators = (getattr(aten, f"{_name}_pad{rank}d_backward").default for rank in (1, 2, 3))
    implements(*_operators)(functools.partial(_mirrored_pad, _mode))
