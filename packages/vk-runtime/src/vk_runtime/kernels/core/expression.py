"""What is computed for each element of an output, as a graph of one-line GLSL formulas."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from .storage import NATURAL_DTYPE, Arithmetic, storage
from .view import View


@dataclass(frozen=True, eq=False)
class Formula:
    """`text` refers to its inputs by name."""

    text: str
    arithmetic: Arithmetic
    inputs: Mapping[str, "Expression"] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Load:
    """An element of a view, which is broadcast to the output's shape."""

    view: View

    @property
    def arithmetic(self) -> Arithmetic:
        return storage(self.view.dtype).arithmetic


@dataclass(frozen=True, eq=False)
class Scalar:
    """A number that travels in place of a slot's address, so that a new value needs no new plan or pipeline."""

    slot: int
    arithmetic: Arithmetic
    bits: int = 0


@dataclass(frozen=True, eq=False)
class Result:
    """What the kernel itself computed for the element."""

    arithmetic: Arithmetic = Arithmetic.FLOAT


Expression = Formula | Load | Scalar | Result


def formula(text: str, arithmetic: Arithmetic = Arithmetic.FLOAT, **inputs: Expression | View) -> Formula:
    """A formula whose inputs are first converted to its own arithmetic."""
    return Formula(text, arithmetic, {name: convert(value, arithmetic) for name, value in inputs.items()})


def convert(value: Expression | View, arithmetic: Arithmetic) -> Expression:
    value = Load(value) if isinstance(value, View) else value
    return value if value.arithmetic is arithmetic else Formula(f"to_{arithmetic.value}(x)", arithmetic, {"x": value})


def rounded(value: Expression, dtype: torch.dtype) -> Expression:
    """The value as it would be after being stored in a dtype and read again."""
    if isinstance(value, Load) and value.view.dtype == dtype:
        return value
    stored = storage(dtype)
    if NATURAL_DTYPE[stored.arithmetic] == dtype:
        return convert(value, stored.arithmetic)
    return formula(f"decode_{stored.name}(opaque(encode_{stored.name}(x)))", stored.arithmetic, x=value)


def walk(root: Expression, seen: set[Expression] | None = None) -> Iterator[Expression]:
    """Each node once, after its inputs."""
    seen = set() if seen is None else seen
    if root not in seen:
        seen.add(root)
        for value in root.inputs.values() if isinstance(root, Formula) else ():
            yield from walk(value, seen)
        yield root


def substitute(root: Expression, replace: Callable[[Load | Scalar | Result], Expression]) -> Expression:
    """The same graph over other leaves."""
    replaced: dict[Expression, Expression] = {}
    for node in walk(root):
        if isinstance(node, Formula):
            inputs = {name: replaced[value] for name, value in node.inputs.items()}
            replaced[node] = Formula(node.text, node.arithmetic, inputs)
        else:
            replaced[node] = replace(node)
    return replaced[root]


def applied_to(epilogue: Expression | None, value: Expression) -> Expression:
    """The epilogue, with `value` in the place of the kernel's result."""
    return substitute(epilogue or Result(), lambda leaf: value if isinstance(leaf, Result) else leaf)
