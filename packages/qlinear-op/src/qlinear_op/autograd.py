"""Gradients through a packed weight. It stays packed between the passes, and is decoded again for the backward one."""

from typing import Any

import torch
from torch import Tensor

from vk_runtime.extension import below_autograd

from .formats import Packed


class Linear(torch.autograd.Function):
    """Takes the arguments of torch.ops.qlinear.linear. The weight itself gets no gradient."""

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, bias: Tensor | None, down: Tensor | None, up: Tensor | None, *weight: Any
    ) -> Tensor:
        ctx.weight = Packed[Tensor](*weight)
        ctx.save_for_backward(source if any(ctx.needs_input_grad[2:4]) else None, down, up)
        return below_autograd(torch.ops.qlinear.linear.default, source, bias, down, up, *weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, down, up = (each if each is None else each.to(grad.dtype) for each in ctx.saved_tensors)
        wanted, rows = ctx.needs_input_grad, grad.reshape(-1, grad.shape[-1])
        of_source = of_down = of_up = None
        if wanted[0]:
            of_source = grad @ torch.ops.qlinear.dequantize(grad.dtype, *ctx.weight)
        if down is not None and up is not None:
            narrow = grad @ up
            of_source = None if of_source is None else of_source + narrow @ down
            if source is not None:
                source = source.reshape(len(rows), -1)
                of_down, of_up = narrow.reshape(len(rows), -1).T @ source, rows.T @ (source @ down.T)
        of_bias = rows.sum(0, dtype=torch.float32) if wanted[1] else None
        return of_source, of_bias, of_down, of_up, *[None] * (len(wanted) - 4)
