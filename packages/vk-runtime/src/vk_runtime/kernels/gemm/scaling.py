"""Brings operands into the range of an engine that multiplies in fp16.

Each row, image or head is scaled by the power of two that puts its largest element just under 2^15. Every bf16 element
down to 2^-28 of that is then exact in fp16, and the rest lie below the rounding of an fp32 accumulator.

The packed fp16 engine also sums in fp16, so there the bound is 2^4: 64 such products stay below 2^14.
"""

from collections.abc import Collection

import torch

from ..core.expression import Expression, Result, applied_to, formula
from ..core.plan import Plan
from ..core.view import View
from ..reduction.reduce import MAXIMUM, reduce
from .engines import PACKED_FP16, Engine


def in_fp16(plan: Plan, engine: Engine, view: View, dims: Collection[int]) -> tuple[View, View]:
    """A contiguous copy, and the fp32 scales that give the view back. They keep `dims`, with size 1."""
    top = 3 if engine is PACKED_FP16 else 14  # the exponent that the largest element gets
    exponent = f"clamp(floatBitsToUint(largest) >> 23, {top + 1}u, 254u)"
    largest = reduce(plan, view, dims, MAXIMUM, term="abs(x) if isfinite(x) else 0.0")
    scales = plan.empty(largest.shape, torch.float32)
    plan.elementwise(scales, formula(f"uintBitsToFloat({exponent} - {top}u << 23)", largest=largest))
    scaled = formula(f"x * uintBitsToFloat({254 + top}u - {exponent} << 23)", x=view, largest=largest)
    return plan.elementwise(plan.empty(view.shape, torch.float16), scaled), scales


def descaled(epilogue: Expression | None, *scales: View) -> Expression:
    """An epilogue that first multiplies the accumulator by these scales."""
    named = {f"scale{number}": scale for number, scale in enumerate(scales)}
    return applied_to(epilogue, formula(f"sum * ({' * '.join(named)})", sum=Result(), **named))  # type: ignore[arg-type]
