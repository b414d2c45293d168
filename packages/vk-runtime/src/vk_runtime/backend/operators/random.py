"""Random numbers are drawn on the CPU, by design: a seed then gives the same picture on every card, and on the CPU."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...driver.capture import refuse
from ..fallback import on_cpu
from ..private import Operator
from ..registry import aten, register
from ..transfer import copy


def _fill(operator: Operator, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    refuse("it draws random numbers")
    return copy(target, operator(torch.empty_like(target, device="cpu"), *args, **kwargs))


def _draw(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    refuse("it draws random numbers")
    return on_cpu(operator, args, kwargs, None)


for _operator in (
    aten.normal_.default,
    aten.uniform_.default,
    aten.exponential_.default,
    aten.bernoulli_.float,
    aten.random_.default,
    aten.random_.to,
    getattr(aten.random_, "from"),
):
    register(_operator, functools.partial(_fill, _operator))

for _operator in (aten.multinomial.default, aten.randperm.generator_out, aten.bernoulli_.Tensor):
    register(_operator, functools.partial(_draw, _operator))
