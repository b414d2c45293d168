"""Batch and instance norms."""

import torch
from torch import Tensor

from ...kernels.core.expression import Expression, Load
from ...kernels.core.notation import compute, constant
from ...kernels.core.plan import Plan
from ...kernels.core.view import Unsupported, View
from ...kernels.indexing.picks import along
from ...kernels.reduction.reduce import SUM, accumulator, reduce
from ..registry import aten, implements, plans
from .layout import image_like
from .rehearsal import rehearse, require


@plans(aten.native_batch_norm.default)
def batch_norm(
    plan: Plan,
    image: View,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_var: View | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[View, View, View]:
    given = {"weight": weight, "bias": bias, "mean": running_mean, "var": running_var}
    require(image.rank >= 2 and image.count and (training or (running_mean and running_var)))
    require(all(view.shape == image.shape[1:2] for view in given.values() if view))
    dtype = rehearse(aten.native_batch_norm, image, *given.values(), training, momentum, eps)[1].dtype
    arithmetic, count = accumulator(image.dtype), image.count // image.shape[1]
    numbers = {"eps": eps, "momentum": momentum, "count": count}
    inputs: dict[str, Expression] = {"weight": constant(1, arithmetic), "bias": constant(0, arithmetic)}
    inputs |= {name: plan.scalar(value, arithmetic) for name, value in numbers.items()}
    inputs |= {name: Load(along(view, 1, image.rank)) for name, view in given.items() if view}

    def store(out: View, text: str, **more: View) -> View:
        return plan.elementwise(out, compute(text, arithmetic, **inputs, **more))

    saved_mean, saved_scale = (plan.empty((image.shape[1] * training,), dtype) for _ in range(2))
    if training:
        dims = [0, *range(2, image.rank)]
        mean = reduce(plan, image, dims, SUM)
        inputs["mean"] = Load(store(mean, "x / count", x=mean))
        var = reduce(plan, image, dims, SUM, term="(x - y) * (x - y)", other=mean)
        inputs["var"] = Load(store(var, "x / count", x=var))
        store(along(saved_mean, 1, image.rank), "mean")
        store(along(saved_scale, 1, image.rank), "rsqrt(var + eps)")
        for running, latest in ((running_mean, "mean"), (running_var, "var * count / (count - 1)")):
            if running:
                old = along(running, 1, image.rank)
                store(old, f"(1 - momentum) * old + momentum * {latest}", old=old)
    out = store(image_like(plan, image, image.shape), "(x - mean) * rsqrt(var + eps) * weight + bias", x=image)
    return out, saved_mean, saved_scale


@implements(aten.instance_norm.default)
def instance_norm(
    image: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    *_: bool,
) -> Tensor:
    if running_mean is not None or running_var is not None or not use_input_stats or not image.numel():
        raise Unsupported("running statistics")
    return torch.group_norm(image, image.size(1), weight, bias, eps).contiguous()
