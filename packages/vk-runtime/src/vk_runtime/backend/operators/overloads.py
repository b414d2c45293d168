"""Finds an operator's overloads, and derives its `out=` and in-place forms from the functional ones."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ...kernels.core.view import collapse
from .. import private
from ..planning import planned
from ..private import Operator
from ..registry import OPERATORS, aten, register, with_out
from ..transfer import is_dense


def _overloads(name: str) -> list[Operator]:
    packet = getattr(aten, name, None)
    every = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [operator for operator in every if private.is_dispatched(operator) and not private.is_composite(operator)]


def _inputs(operator: Operator) -> list[tuple[str, str]]:
    parameters = private.schema(operator).arguments
    return [(parameter.name, str(parameter.type)) for parameter in parameters if not parameter.is_out]


def _has_out(operator: Operator) -> bool:
    return any(parameter.is_out for parameter in private.schema(operator).arguments)


def _is_factory(operator: Operator) -> bool:
    return not any("Tensor" in kind for _, kind in _inputs(operator))


def overloads(*names: str) -> Iterator[Operator]:
    """Those that need a kernel, less the `out=` forms."""
    return (operator for name in names for operator in _overloads(name) if not _has_out(operator))


def by_name(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument under its name in the schema, defaults included."""
    given = {parameter.name: parameter.default_value for parameter in private.schema(operator).arguments}
    return given | dict(zip(given, args, strict=False)) | kwargs


def is_in_place(operator: Operator) -> bool:
    return private.schema(operator).arguments[0].alias_info is not None


def _refusing_overlap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Threads would race. Like PyTorch, this looks only at tensors without gaps."""

    def checked(target: Tensor, *args: Any, **kwargs: Any) -> Any:
        for other in args:
            if (
                isinstance(other, Tensor)
                and -other.nbytes < (shift := other.data_ptr() - target.data_ptr()) < target.nbytes
            ):
                same = not shift and collapse(other.shape, other.stride()) == collapse(target.shape, target.stride())
                if not same and other.numel() and target.numel() and is_dense(target) and is_dense(other):
                    raise RuntimeError(
                        "unsupported operation: some elements of the input tensor and the written-to tensor refer to "
                        "a single memory location. Please clone() the tensor before performing the operation."
                    )
        return function(target, *args, **kwargs)

    return checked


def plans_each(*names: str, late_numbers: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a planner for all overloads of these names. It takes the overload before the plan."""

    def decorate(planner: Callable[..., Any]) -> Callable[..., Any]:
        for operator in overloads(*names):
            function = planned(functools.partial(planner, operator), late_numbers=late_numbers)
            register(operator, _refusing_overlap(function) if is_in_place(operator) else function)
        return planner

    return decorate


def _in_place(operator: Operator, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return target.copy_(operator(target, *args, **kwargs))


def derive_forms() -> None:
    """Gives each functional operator the `out=` and in-place forms that it still lacks."""
    for operator in list(OPERATORS):
        name = operator.overloadpacket.__name__
        if _has_out(operator) or name.endswith("_") or _is_factory(operator):
            continue
        for form in _overloads(name) + _overloads(f"{name}_"):
            if form not in OPERATORS and _inputs(form) == _inputs(operator):
                if _has_out(form):
                    with_out(operator, form)
                else:
                    register(form, functools.partial(_in_place, operator))
