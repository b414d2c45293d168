"""Plans stockham.comp: one pass for each factor of the length."""

import math
from pathlib import Path

import torch

from ..core.arguments import Divisor, Read
from ..core.complex import parts
from ..core.expression import Result
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.storage import Arithmetic
from ..core.view import View, stride_order

_THREADS = 256
_BEST_RADIX = 8
_LARGEST_RADIX = 127  # a pass costs each element `radix` terms, and Bluestein's algorithm about 300 in all
_TERM_COST = 20.0


def radices(points: int) -> list[int] | None:
    """None if the length has too large a prime factor."""
    found: list[int] = []
    for radix in (*range(_BEST_RADIX, 1, -1), *range(_BEST_RADIX + 1, _LARGEST_RADIX + 1)):
        while points % radix == 0:
            found.append(radix)
            points //= radix
    return (found or [1]) if points == 1 else None


def fft(plan: Plan, source: View, dim: int, points: int, inverse: bool, scale: float, out: View) -> View:
    """A real `out` makes `source` the first half of a Hermitian spectrum. A short `out` gets the first frequencies."""
    order = stride_order(out.strides)
    source, target, dim = source.permute(order), out.permute(order), order.index(dim)
    inner, done, passes = math.prod(source.shape[dim + 1 :]), 1, radices(points)
    assert passes is not None
    for radix in passes if out.count else ():
        is_last = done * radix == points
        shape = (*source.shape[:dim], points, *source.shape[dim + 1 :])
        result = target if is_last else plan.empty(shape, torch.complex64)
        kernel = Kernel(
            Path(__file__).with_name("stockham.comp"),
            "fft",
            f"fft {result.count // result.shape[dim]}x{points}, radix {radix}",
            groups=ceil_div(result.count, _THREADS),
            cost=result.count * (16 * BYTE_COST + radix * _TERM_COST),
            arguments={
                "source": Read(source),
                "count": result.count,
                "points": points,
                "inputs": source.shape[dim],
                "outputs": Divisor(result.shape[dim]),
                "inner": Divisor(inner),
                "done": Divisor(done),
                "span": Divisor(done * radix),
                "radix": radix,
                "spacing": points // radix,
                "turn": (math.tau if inverse else -math.tau) / (done * radix),
                "scale": float(scale if is_last else 1),
            },
            defines={"REAL_SOURCE": not source.dtype.is_complex, "HERMITIAN": done == 1 and not out.dtype.is_complex},
            threads=_THREADS,
            result=Arithmetic.COMPLEX,
        )
        plan.launch(kernel, result, None if result.dtype.is_complex else parts(Result(Arithmetic.COMPLEX))[0])
        source, done = result, done * radix
    return out
