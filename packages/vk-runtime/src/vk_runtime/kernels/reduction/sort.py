"""Plans merge.comp, for sorting and for top-k, which drops all but the best k of each run as it goes."""

from pathlib import Path

import torch

from ..core.arguments import Argument, Divisor, Read, Write
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel
from ..core.notation import glsl
from ..core.plan import Plan
from ..core.storage import Arithmetic, storage
from ..core.view import Unsupported, View

_FILE = Path(__file__).with_name("merge.comp")
_WAYS = 8


def sort(plan: Plan, source: View, descending: bool, values: View, origins: View) -> None:
    """Along the last dimension, as far as `values` reaches. NaN counts as the largest number."""
    arithmetic = storage(source.dtype).arithmetic
    if arithmetic is Arithmetic.COMPLEX:
        raise Unsupported("complex numbers have no order")
    if not values.count:
        return
    ascending = (
        "int(a) < int(b)" if arithmetic is Arithmetic.BOOL else glsl("a < b or isnan(b) and not isnan(a)", arithmetic)
    )
    wanted, run = values.shape[-1], 1
    rows, previous = values.count // wanted, None
    while previous is not origins:
        steps, kept = source.shape[-1], min(run * _WAYS, wanted)
        remaining = steps // (run * _WAYS) * kept + min(steps % (run * _WAYS), kept)
        merged, merged_origins = values, origins
        if steps > run * _WAYS:
            merged, merged_origins = (plan.empty((rows, remaining), dtype) for dtype in (source.dtype, torch.int32))
        arguments: dict[str, Argument] = {
            "values": Read(source),
            **({"origins": Read(previous)} if previous else {}),
            "merged": Write(merged),
            "merged_origins": Write(merged_origins),
            "count": source.count,
            "steps": Divisor(steps),
            "run": Divisor(run),
            "kept": kept,
            "remaining": remaining,
        }
        defines = {
            "WAYS": _WAYS,
            "FIRST": previous is None,
            "DESCENDING": descending,
            "ASCENDS": ascending,
            "Value": arithmetic.value,
            "Origin": storage(merged_origins.dtype).arithmetic.value,
        }
        cost = BYTE_COST * source.count * _WAYS * 4 * run.bit_length()
        plan.launch(
            Kernel(_FILE, "reduction", f"sort {rows}x{steps}", ceil_div(source.count, 256), cost, arguments, defines)
        )
        source, previous, run = merged, merged_origins, kept
