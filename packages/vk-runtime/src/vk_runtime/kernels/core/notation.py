"""Formulas are written once, in Python's syntax, and translated to the GLSL of each arithmetic.

A call of `name` becomes one of `f32_name`, `f64_name` or `integer_name`. Where that is missing, so is the kernel.
"""

import ast
import functools
import re
from pathlib import Path

from .expression import Expression, Formula, convert
from .storage import NATURAL_DTYPE, STORAGE, Arithmetic, scalar_bits
from .view import Unsupported, View

_PREFIXES = {Arithmetic.FLOAT: "f32", Arithmetic.INT: "integer", Arithmetic.LONG: "integer", Arithmetic.DOUBLE: "f64"}
_LIBRARY = frozenset(
    name for file in Path(__file__).parent.glob("*.glsl") for name in re.findall(r"(\w+)\(", file.read_text("utf-8"))
)
_PREDICATES = ("isnan", "isfinite", "signbit")
_CONSTANTS = {"inf": float("inf"), "pi": 3.141592653589793}
_OPERATORS: dict[type, tuple[str, str]] = {
    ast.Add: ("+", "add"),
    ast.Sub: ("-", "subtract"),
    ast.Mult: ("*", "multiply"),
    ast.Div: ("/", "divide"),
    ast.USub: ("-", "negate"),
    ast.Eq: ("==", "equal"),
    ast.NotEq: ("!=", "unequal"),
    ast.Lt: ("<", "less"),
    ast.LtE: ("<=", "at_most"),
    ast.Gt: (">", "greater"),
    ast.GtE: (">=", "at_least"),
    ast.BitAnd: ("&", "and"),
    ast.BitOr: ("|", "or"),
    ast.BitXor: ("^", "xor"),
    ast.Invert: ("~", "invert"),
}
"""Each is GLSL's own, unless the arithmetic has a function of this name."""


def literal(value: float, arithmetic: Arithmetic) -> str:
    high, low = divmod(scalar_bits(arithmetic, value), 1 << 32)
    return f"decode_{STORAGE[NATURAL_DTYPE[arithmetic]].name}(uvec2({low:#x}u, {high:#x}u))"


def glsl(source: str | ast.expr, arithmetic: Arithmetic) -> str:
    """One expression, whose names stay as they are."""
    prefix = _PREFIXES.get(arithmetic)

    def of(node: ast.expr) -> str:
        return glsl(node, arithmetic)

    match ast.parse(source, mode="eval").body if isinstance(source, str) else source:
        case ast.Name(name):
            return literal(_CONSTANTS[name], arithmetic) if name in _CONSTANTS else name
        case ast.Constant(int() | float() as value):
            return str(value).lower() if isinstance(value, bool) else literal(value, arithmetic)
        case ast.IfExp(test, chosen, otherwise):
            return f"({of(test)} ? {of(chosen)} : {of(otherwise)})"
        case ast.BoolOp(connective, values):
            return f"({(' && ' if isinstance(connective, ast.And) else ' || ').join(map(of, values))})"
        case ast.UnaryOp(ast.Not(), operand):
            return f"!{of(operand)}"
        case ast.Call(ast.Name(name), operands):
            if f"{prefix}_{name}" not in _LIBRARY:
                raise Unsupported(f"no {name} in {NATURAL_DTYPE[arithmetic]}")
            return f"{prefix}_{name}({', '.join(map(of, operands))})"
        case ast.UnaryOp(operator, operand):
            symbol, name = _OPERATORS[type(operator)]
            return f"{prefix}_{name}({of(operand)})" if f"{prefix}_{name}" in _LIBRARY else f"({symbol}{of(operand)})"
        case ast.BinOp(left, infix, right) | ast.Compare(left, [infix], [right]):
            symbol, name = _OPERATORS[type(infix)]
            if f"{prefix}_{name}" in _LIBRARY and not _is_truth(left):
                return f"{prefix}_{name}({of(left)}, {of(right)})"
            return f"({of(left)} {symbol} {of(right)})"
    raise SyntaxError(f"Not a formula: {source}")


def _is_truth(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Name(name)):
            return name in _PREDICATES
        case ast.Constant(value):
            return isinstance(value, bool)
    return isinstance(node, ast.Compare | ast.BoolOp) or isinstance(getattr(node, "op", None), ast.Not)


@functools.cache
def _statements(text: str, arithmetic: Arithmetic) -> list[tuple[str, str, Arithmetic, list[str]]]:
    """What each assigns to, its GLSL, its type, and the names that it reads."""
    statements = []
    for statement in ast.parse(text).body:
        assert isinstance(statement, ast.Assign | ast.Expr)
        target = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else ""
        value = statement.value
        names = [node.id for node in ast.walk(value) if isinstance(node, ast.Name)]
        statements.append((target, glsl(value, arithmetic), Arithmetic.BOOL if _is_truth(value) else arithmetic, names))
    return statements


def compute(text: str, arithmetic: Arithmetic, /, **inputs: Expression | View) -> Expression:
    """Assignments and then an expression. Inputs are converted to the arithmetic, but `mask` and `condition` to bool.

    Truth values are computed on as the integers 0 and 1.
    """
    arithmetic = Arithmetic.INT if arithmetic is Arithmetic.BOOL else arithmetic
    known = {
        name: convert(value, Arithmetic.BOOL if name in ("mask", "condition") else arithmetic)
        for name, value in inputs.items()
    }
    for target, code, result, names in _statements(text, arithmetic):
        known[target] = Formula(code, result, {name: known[name] for name in names if name in known})
    return known[""]


def constant(value: float, arithmetic: Arithmetic) -> Expression:
    """A number that is part of the kernel's text. One that varies between calls belongs in Plan.scalar."""
    return Formula(literal(value, arithmetic), arithmetic)
