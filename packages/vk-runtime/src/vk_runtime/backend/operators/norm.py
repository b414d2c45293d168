"""Layer, RMS and group norms, and softmax."""

import functools
import math
from typing import Any

import torch

from ...kernels.core.expression import Expression, Result, formula
from ...kernels.core.plan import Plan
from ...kernels.core.storage import require_floats
from ...kernels.core.view import Unsupported, View, channels_last_order
from ...kernels.norm.group import group_norm
from ...kernels.norm.rows import Mode, normalise_rows
from ..registry import aten, plans


def _check(source: View, parameters: tuple[View | None, ...], shape: tuple[int, ...]) -> None:
    for view in filter(None, (source, *parameters)):
        require_floats(view.dtype)
    if any(view.shape != shape for view in filter(None, parameters)):
        raise Unsupported("invalid arguments")


def _over_last(
    plan: Plan, mode: Mode, source: View, shape: list[int], weight: View | None, bias: View | None, epsilon: float
) -> View:
    _check(source, (weight, bias), tuple(shape))
    if not shape or source.shape[-len(shape) :] != tuple(shape):
        raise Unsupported("invalid arguments")
    value: Expression = Result()
    if weight:
        value = formula("x * weight", x=value, weight=weight)
    if bias:
        value = formula("x + bias", x=value, bias=bias)
    out = plan.empty(source.shape, source.dtype)
    normalise_rows(plan, mode, source, math.prod(shape), out, value, epsilon)
    return out


@plans(aten.layer_norm.default)
def layer_norm(
    plan: Plan,
    source: View,
    shape: list[int],
    weight: View | None = None,
    bias: View | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> View:
    return _over_last(plan, Mode.LAYER_NORM, source, shape, weight, bias, eps)


@plans(aten.rms_norm.default)
def rms_norm(plan: Plan, source: View, shape: list[int], weight: View | None = None, eps: float | None = None) -> View:
    epsilon = torch.finfo(torch.float32).eps if eps is None else eps
    return _over_last(plan, Mode.RMS_NORM, source, shape, weight, None, epsilon)


@plans(aten.group_norm.default)
def grouped(
    plan: Plan,
    image: View,
    groups: int,
    weight: View | None = None,
    bias: View | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> View:
    if image.rank < 2 or groups < 1 or image.shape[1] % groups:
        raise Unsupported("invalid arguments")
    _check(image, (weight, bias), image.shape[1:2])
    last = channels_last_order(image.rank)
    out = plan.empty(image.shape, image.dtype, last if image.appears_channels_last else None, last)
    if image.count:
        weight = weight or plan.table(torch.ones((), dtype=torch.float32, device="cpu"))
        bias = bias or plan.table(torch.zeros((), dtype=torch.float32, device="cpu"))
        group_norm(plan, plan.channels_last(image), groups, weight, bias, eps, out)
    return out


def _softmax(mode: Mode, plan: Plan, source: View, dim: int, widen: bool | torch.dtype | None = None) -> View:
    require_floats(source.dtype)
    if isinstance(widen, torch.dtype) and widen not in (source.dtype, torch.float32):
        raise Unsupported("a narrower dtype")
    out = plan.empty(source.shape, torch.float32 if widen in (True, torch.float32) else source.dtype)
    rows, target = (view.move(view.dim(dim), -1) if view.rank else view for view in (source, out))
    normalise_rows(plan, mode, rows, math.prod(rows.shape[-1:]), target)
    return out


for _operator, _mode in {
    aten._softmax.default: Mode.SOFTMAX,
    aten._log_softmax.default: Mode.LOG_SOFTMAX,
    aten._safe_softmax.default: Mode.SAFE_SOFTMAX,
}.items():
    plans(_operator)(functools.partial(_softmax, _mode))
