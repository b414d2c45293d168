"""Plans reduce.comp, from which every reduction is made."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from ..core.arguments import Argument, Divisor, Read, Write
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel, access
from ..core.notation import glsl, literal
from ..core.plan import Plan
from ..core.storage import NATURAL_DTYPE, Arithmetic, storage
from ..core.view import View, stride_order

_FILE = Path(__file__).with_name("reduce.comp")
_THREADS = 256
_ENOUGH_GROUPS = 1024  # to fill the largest card
_FEWEST_LOADS, _MOST_LOADS = 8, 256  # for each thread; long serial sums would also gather rounding errors


@dataclass(frozen=True)
class Combination:
    """An associative formula in `a` and `b`."""

    text: str
    identity: float

    def defines(self, arithmetic: Arithmetic) -> dict[str, str]:
        identity, dtype = self.identity, NATURAL_DTYPE[arithmetic]
        if math.isinf(identity) and not dtype.is_floating_point:
            identity = torch.iinfo(dtype).max if identity > 0 else torch.iinfo(dtype).min
        return {
            "Total": arithmetic.value,
            "TO_TOTAL": f"to_{arithmetic.value}",
            "COMBINE": glsl(self.text, arithmetic),
            "IDENTITY": literal(identity, arithmetic),
        }


SUM = Combination("a + b", 0)
PRODUCT = Combination("a * b", 1)
MAXIMUM = Combination("maximum(a, b)", -math.inf)
MINIMUM = Combination("minimum(a, b)", math.inf)


def accumulator(dtype: torch.dtype) -> Arithmetic:
    return Arithmetic.INT if dtype == torch.bool else storage(dtype).arithmetic


def _bits(count: int) -> int:
    return max(count - 1, 0).bit_length()


def reduce(
    plan: Plan,
    source: View,
    dims: Collection[int],
    combination: Combination,
    arithmetic: Arithmetic | None = None,
    term: str = "x",
    other: View | None = None,
    numbered: bool = False,
) -> View:
    """Combines `term`, a formula in each element `x` and the matching one `y` of `other`, over the dimensions.

    The result keeps them with size 1, and has the arithmetic's natural dtype. If `numbered`, the term is a condition,
    and what is combined is the row-major position of each element that meets it.
    """
    operand = arithmetic or accumulator(source.dtype)
    total = Arithmetic.INT if numbered else operand
    order = stride_order(source.strides)
    kept = [dim for dim in order if dim not in dims]
    reduced = sorted(dims) if numbered else [dim for dim in order if dim in dims]
    shape = [1 if dim in dims else size for dim, size in enumerate(source.shape)]
    out = plan.empty(shape, NATURAL_DTYPE[total], order)
    count, length = out.count, math.prod(source.shape[dim] for dim in dims)
    if not count:
        return out
    if not length:
        return plan.elementwise(out, plan.scalar(combination.identity, total))

    innermost = [dim for dim in order if source.shape[dim] > 1 and source.strides[dim]][-1:]
    across = bool(innermost) and innermost[0] in kept
    nesting = reduced + kept if across else kept + reduced
    read = source.permute(nesting)
    run = count if across else length
    widths = (4,) if across or source.dtype.itemsize > 2 else (8, 4)
    width = next((width for width in widths if run % width == 0 and access(read, width) == "ADJACENT"), 1)
    columns, loads = (count // width, length) if across else (count, length // width)
    if across:
        lane_bits = max(min(_bits(loads // _FEWEST_LOADS), 3), 8 - _bits(columns))
    else:
        lane_bits = min(max(_bits(loads // _FEWEST_LOADS), min(_bits(loads), 3)), 8)
    tiles = ceil_div(columns, _THREADS >> lane_bits)
    rounds = ceil_div(loads, 1 << lane_bits)
    # As in split-K, a long reduction is split over workgroups, and a second pass reduces their partial results.
    splits = max(min(_ENOUGH_GROUPS // tiles, rounds // _FEWEST_LOADS), ceil_div(rounds, _MOST_LOADS))
    split_length = ceil_div(rounds, splits) << lane_bits
    splits = ceil_div(loads, split_length)

    totals = plan.empty((splits, count), out.dtype) if splits > 1 else out.permute(order)
    arguments: dict[str, Argument] = {
        "source": Read(read),
        **({"other": Read(other.expand(source.shape).permute(nesting))} if other else {}),
        "totals": Write(totals),
        "count": count,
        "steps": length,
        "lane_bits": lane_bits,
        "splits": Divisor(splits),
        "split_length": split_length if across else split_length * width,
    }
    defines = {
        "ACROSS": across,
        "PAIRED": other is not None,
        "Other": storage((other or source).dtype).arithmetic.value,
        "NUMBERED": numbered,
        "Source": storage(source.dtype).arithmetic.value,
        "Operand": operand.value,
        "TO_OPERAND": f"to_{operand.value}",
        "TERM": glsl(term, operand),
        **combination.defines(total),
    }
    cost = BYTE_COST * source.count * (source.dtype.itemsize + 32 * (operand is Arithmetic.DOUBLE))
    plan.launch(
        Kernel(
            _FILE, "reduction", f"reduce {count}x{length}", tiles * splits, cost, arguments, defines, _THREADS, width
        )
    )
    return out if splits == 1 else reduce(plan, totals, [0], combination).strided(out.shape, out.strides)
