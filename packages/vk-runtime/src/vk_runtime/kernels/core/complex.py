"""Complex numbers are computed as their two parts. A complex128 is also stored so, being too wide for one access."""

import torch

from .expression import Expression, Formula, Load, convert
from .notation import compute, constant
from .storage import Arithmetic
from .view import View


def _halves(view: View) -> tuple[View, View]:
    pairs = view.reinterpret(torch.float64)
    return pairs.select(-1, 0), pairs.select(-1, 1)


def parts(value: Expression) -> tuple[Expression, Expression]:
    """The real and imaginary parts of any value."""
    if isinstance(value, Load) and value.view.dtype == torch.complex128:
        real, imaginary = _halves(value.view)
        return Load(real), Load(imaginary)
    if value.arithmetic is Arithmetic.COMPLEX:
        return Formula("z.x", Arithmetic.FLOAT, {"z": value}), Formula("z.y", Arithmetic.FLOAT, {"z": value})
    return value, constant(0, Arithmetic.FLOAT)


def assignments(out: View, real: Expression, imaginary: Expression) -> list[tuple[View, Expression]]:
    """The assignments that store a complex number in a view of any dtype."""
    if out.dtype == torch.complex128:
        return list(zip(_halves(out), (real, imaginary), strict=True))
    if out.dtype == torch.complex64:
        inputs = {"a": convert(real, Arithmetic.FLOAT), "b": convert(imaginary, Arithmetic.FLOAT)}
        return [(out, Formula("vec2(a, b)", Arithmetic.COMPLEX, inputs))]
    if out.dtype == torch.bool:
        return [(out, compute("a != 0 or b != 0", real.arithmetic, a=real, b=imaginary))]
    return [(out, real)]
