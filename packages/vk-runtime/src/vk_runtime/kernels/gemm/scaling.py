"""Takes bf16 operands through hardware that multiplies only fp16.

Each row, image or head is scaled by the power of two that puts its largest element just under 2^15. Every element down
to 2^-28 of that is then exact in fp16, and the rest lie below the rounding of an fp32 sum.
"""

from collections.abc import Collection

import torch

from ..core.expression import Expression, Result, formula, substitute
from ..core.plan import Plan
from ..core.view import View
from ..reduction.reduce import MAXIMUM, reduce
from .engines import engine_for

_WORTH_TWO_PASSES = 192  # uses of each element
_EXPONENT = "clamp(floatBitsToUint(peak) >> 23, 15u, 254u)"


def pays(plan: Plan, dtype: torch.dtype, kind: str, uses: int) -> bool:
    """`uses` is how often the less used operand's elements are multiplied."""
    gains = engine_for(plan, torch.float16, kind) is not engine_for(plan, dtype, kind)
    return dtype == torch.bfloat16 and gains and uses >= _WORTH_TWO_PASSES


def in_fp16(plan: Plan, view: View, dims: Collection[int]) -> tuple[View, View]:
    """A contiguous copy, and the fp32 units that it counts in. They keep `dims`, which share a unit, with size 1."""
    peaks = reduce(plan, view, dims, MAXIMUM, term="abs(x) if isfinite(x) else 0.0")
    units = plan.empty(peaks.shape, torch.float32)
    plan.elementwise(units, formula(f"uintBitsToFloat({_EXPONENT} - 14u << 23)", peak=peaks))
    scaled = formula(f"x * uintBitsToFloat(268u - {_EXPONENT} << 23)", x=view, peak=peaks)
    return plan.elementwise(plan.empty(view.shape, torch.float16), scaled), units


def descaled(value: Expression | None, *units: View) -> Expression:
    """An epilogue for sums that count in the product of these units."""
    named = {f"unit{number}": unit for number, unit in enumerate(units)}
    true = formula(f"sum * ({' * '.join(named)})", sum=Result(), **named)  # type: ignore[arg-type]
    return substitute(value or Result(), lambda leaf: true if isinstance(leaf, Result) else leaf)
