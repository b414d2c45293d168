"""Takes bf16 operands through hardware that multiplies only fp16.

Each row, image or head is scaled by the power of two that puts its largest element just under 2^15. Every element down
to 2^-28 of that is then exact in fp16, and the rest lie below the rounding of an fp32 accumulator.
"""

from collections.abc import Collection

import torch

from ..core.expression import Expression, Result, formula, substitute
from ..core.plan import Plan
from ..core.view import View
from ..reduction.reduce import MAXIMUM, reduce

_EXPONENT = "clamp(floatBitsToUint(largest) >> 23, 15u, 254u)"


def in_fp16(plan: Plan, view: View, dims: Collection[int]) -> tuple[View, View]:
    """A contiguous copy, and the fp32 scales that give the view back. They keep `dims`, with size 1."""
    largest = reduce(plan, view, dims, MAXIMUM, term="abs(x) if isfinite(x) else 0.0")
    scales = plan.empty(largest.shape, torch.float32)
    plan.elementwise(scales, formula(f"uintBitsToFloat({_EXPONENT} - 14u << 23)", largest=largest))
    scaled = formula(f"x * uintBitsToFloat(268u - {_EXPONENT} << 23)", x=view, largest=largest)
    return plan.elementwise(plan.empty(view.shape, torch.float16), scaled), scales


def descaled(epilogue: Expression | None, *scales: View) -> Expression:
    """An epilogue that first multiplies the accumulator by these scales."""
    named = {f"scale{number}": scale for number, scale in enumerate(scales)}
    true = formula(f"sum * ({' * '.join(named)})", sum=Result(), **named)  # type: ignore[arg-type]
    return substitute(epilogue or Result(), lambda leaf: true if isinstance(leaf, Result) else leaf)
