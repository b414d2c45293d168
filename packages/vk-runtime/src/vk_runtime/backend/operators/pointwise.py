"""Elementwise operators. Each is a row: a GLSL formula over its schema's argument names."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ...kernels.core.expression import Expression, Formula, Load, convert, rounded
from ...kernels.core.plan import Number, Plan
from ...kernels.core.storage import Arithmetic, storage
from ...kernels.core.view import Unsupported, View, dense_strides, stride_order
from .. import private
from ..planning import planned
from ..private import Operator
from ..registry import aten, register, with_out


@dataclass(frozen=True)
class Row:
    """A formula for each arithmetic that the operator has a kernel for."""

    real: str | None = None
    integer: str | None = None
    boolean: str | None = None

    def text(self, arithmetic: Arithmetic) -> str:
        texts = {
            Arithmetic.FLOAT: self.real,
            Arithmetic.INT: self.integer,
            Arithmetic.LONG: self.integer,
            Arithmetic.BOOL: self.boolean,
        }
        if (text := texts.get(arithmetic)) is None:
            raise Unsupported(f"no kernel in {arithmetic.name.lower()} arithmetic")
        return text


def numeric(text: str, boolean: str | None = None) -> Row:
    return Row(text, text, boolean)


def universal(text: str) -> Row:
    return Row(text, text, text)


ROWS = {
    "add": numeric("self + alpha * other"),
    "sub": numeric("self - alpha * other"),
    "mul": numeric("self * other", "self && other"),
    "div": Row("self / other"),
    "neg": numeric("-self"),
    "addcmul": numeric("self + value * tensor1 * tensor2"),
    "exp": Row("exp(self)"),
    "sigmoid": Row("sigmoid(self)"),
    "silu": Row("self * sigmoid(self)"),
    "gelu": Row("self * normal_tail(-self)"),
    "eq": universal("self == other"),
    "where": universal("condition ? self : other"),
    "fill": universal("value"),
    "zero": numeric("0", "false"),
}
_CONDITIONS = ("condition", "mask")


def _miniature(value: Any) -> Any:
    """A CPU stand-in, from which PyTorch itself tells the result's dtype and layout, or objects to the arguments."""
    if isinstance(value, Number):
        return torch.ones_like(value.example) if isinstance(value.example, torch.Tensor) else type(value.example)(1)
    if not isinstance(value, View):
        return value
    seen = value.apparent or value.strides
    shape = [min(size, 2) for size in value.shape]
    strides = [step * bool(stride) for step, stride in zip(dense_strides(shape, value.order), seen, strict=True)]
    return torch.ones(1 << value.rank, dtype=value.dtype, device="cpu").as_strided(shape, strides)


def _plan(operator: Operator, row: Row, plan: Plan, *args: Any, **kwargs: Any) -> View:
    parameters = private.schema(operator).arguments
    given = {parameter.name: parameter.default_value for parameter in parameters}
    given |= dict(zip(given, args, strict=False)) | kwargs
    if any(isinstance(value, str) for value in kwargs.values()):
        raise Unsupported("no kernel for this mode")
    small = {name: _miniature(value) for name, value in given.items()}
    views = [value for value in given.values() if isinstance(value, View)]
    try:
        shape = numpy.broadcast_shapes(*(view.shape for view in views))
        result = operator.overloadpacket(*list(small.values())[: len(args)], **{name: small[name] for name in kwargs})
    except (ValueError, RuntimeError) as error:
        raise Unsupported("invalid arguments") from error

    in_place = parameters[0].alias_info is not None
    if in_place:
        out = args[0]
        if not isinstance(out, View) or out.shape != shape:
            raise Unsupported("invalid arguments")
    else:
        full = [view for view in views if view.shape == shape]
        model = next((view for view in full if view.apparent), next(iter(full), None))
        order = stride_order(result.stride())
        out = plan.empty_like(model, shape, result.dtype, order) if model else plan.empty(shape, result.dtype, order)

    compared = [small[name] for name in ("self", "other") if name in small]
    common = result.dtype
    if (in_place or common == torch.bool) and len(compared) == 2:
        common = torch.result_type(*compared)
    elif common == torch.bool:
        common = small["self"].dtype
    arithmetic = storage(common).arithmetic
    text = row.text(arithmetic)

    def operand(name: str, value: Any) -> Expression:
        if name in _CONDITIONS:
            return convert(value, Arithmetic.BOOL)
        if not isinstance(value, View | Number):
            return Formula(f"{arithmetic.value}({value})", arithmetic)
        loaded = Load(value) if isinstance(value, View) else plan.scalar(value, arithmetic)
        return rounded(loaded, common) if result.dtype == torch.bool else convert(loaded, arithmetic)

    inputs = {name: operand(name, value) for name, value in given.items() if name in text}
    return plan.map(out, Formula(text, Arithmetic.BOOL if result.dtype == torch.bool else arithmetic, inputs))


def _register(name: str, row: Row) -> None:
    packets = [getattr(aten, spelling) for spelling in (name, f"{name}_") if hasattr(aten, spelling)]
    overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    functional: dict[str, Operator] = {}
    for operator in filter(private.is_dispatched, overloads):
        parameters = private.schema(operator).arguments
        signature = [(parameter.name, str(parameter.type)) for parameter in parameters if not parameter.is_out]
        if not private.is_composite(operator) and len(signature) == len(parameters):
            register(operator, planned(functools.partial(_plan, operator, row), late_numbers=True))
            functional.setdefault(str(signature), operator)
    for operator in filter(private.is_dispatched, overloads):
        parameters = private.schema(operator).arguments
        signature = [(parameter.name, str(parameter.type)) for parameter in parameters if not parameter.is_out]
        if len(signature) < len(parameters) and str(signature) in functional:
            with_out(functional[str(signature)], operator)


for _name, _row in ROWS.items():
    _register(_name, _row)
