"""The operator table: how functions and planners become PyTorch's kernels for this device."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.core.view import Unsupported
from . import devices, private, slabs
from .fallback import on_cpu
from .planning import planned
from .private import Operator

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")
OPERATORS: set[Operator] = set()
"""Those with an implementation of ours."""
_WITH_DERIVATIVES: dict[Operator, Callable[..., Tensor | None]] = {}


def register(operator: Operator, function: Callable[..., Any]) -> None:
    """The function takes the schema's arguments, less trailing defaults.

    Where it raises Unsupported, the operator runs on the CPU or, if it is a composite, is usually decomposed.
    """
    composite = private.is_composite(operator)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Unsupported as refusal:
            reason, decomposes = str(refusal), composite and not _is_for_the_cpu(refusal)
        return private.decompose(operator, *args, **kwargs) if decomposes else on_cpu(operator, args, kwargs, reason)

    OPERATORS.add(operator)
    library.impl(operator, kernel, "PrivateUse1")
    if composite:
        with warnings.catch_warnings(action="ignore"):  # that it replaces PyTorch's own
            library.impl(operator, functools.partial(_differentiable, operator), "AutogradPrivateUse1")


def _is_for_the_cpu(refusal: Unsupported) -> bool:
    """The parts of a composite, such as attention's scores, can take far more memory than the CPU's kernel does."""
    return str(refusal) in slabs.REASONS or any(str(refusal) in gpu.disabled.values() for gpu in devices.opened())


def _differentiable(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """A composite has no derivative of its own. Where a gradient is needed, it is decomposed unless we have one."""
    if torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in private.leaves((args, kwargs))
    ):
        ours = None if private.transforms_are_active() else _WITH_DERIVATIVES.get(operator)
        result = ours(*args, **kwargs) if ours else None
        return private.decompose(operator, *args, **kwargs) if result is None else result
    return private.below_autograd(operator, *args, **kwargs)


def implements[Function: Callable[..., Any]](*operators: Operator) -> Callable[[Function], Function]:
    """Registers a function on tensors."""

    def decorate(function: Function) -> Function:
        for operator in operators:
            register(operator, function)
        return function

    return decorate


def differentiates[Function: Callable[..., Any]](operator: Operator) -> Callable[[Function], Function]:
    """Registers what a composite runs when a gradient is needed. It may return None, to have it decomposed."""

    def decorate(function: Function) -> Function:
        _WITH_DERIVATIVES[operator] = function
        return function

    return decorate


def plans[Function: Callable[..., Any]](
    *operators: Operator, late_numbers: bool = False
) -> Callable[[Function], Function]:
    """Registers a planner."""

    def decorate(planner: Function) -> Function:
        implements(*operators)(planned(planner, late_numbers=late_numbers))
        return planner

    return decorate


def with_out(operator: Operator, out_operator: Operator) -> None:
    """Serves an `out=` overload by the functional one and a copy, which the queue fuses into it where it can."""
    names = [parameter.name for parameter in private.schema(out_operator).arguments if parameter.is_out]

    def function(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(name) for name in names]
        results = operator(*args, **kwargs)
        for target, result in zip(targets, results if len(names) > 1 else [results], strict=True):
            if result.dtype != target.dtype and torch.Tag.pointwise not in operator.tags:
                raise Unsupported("an `out` of another dtype")  # some refuse it, and others compute in it
            if not torch.can_cast(result.dtype, target.dtype):
                raise RuntimeError(
                    f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
                )
            (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
        return tuple(targets) if len(names) > 1 else targets[0]

    register(out_operator, function)
