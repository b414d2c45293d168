"""Plans scan.comp: the totals of chunks, then their running totals, then each chunk's own."""

import math
from pathlib import Path

from ..core.arguments import Argument, Divisor, Read, Write
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.storage import NATURAL_DTYPE, storage
from ..core.view import View
from .reduce import Combination

_FILE = Path(__file__).with_name("scan.comp")
_CHUNK = 32


def scan(plan: Plan, source: View, dim: int, combination: Combination, out: View) -> View:
    if not out.count:
        return out
    arithmetic, steps = storage(out.dtype).arithmetic, source.shape[dim]
    shape = (math.prod(source.shape[:dim]), ceil_div(steps, _CHUNK), math.prod(source.shape[dim + 1 :]))
    count = math.prod(shape)

    def walk(target: View, carried: View | None = None) -> View:
        arguments: dict[str, Argument] = {
            "source": Read(source),
            **({"carried": Read(carried)} if carried else {}),
            "target": Write(target),
            "count": count,
            "steps": steps,
            "chunks": Divisor(shape[1]),
            "inner": Divisor(shape[2]),
        }
        defines = {"CHUNK": _CHUNK, "CARRIES": bool(carried), "TOTALS_ONLY": target is not out}
        cost = BYTE_COST * source.count * (source.dtype.itemsize + out.dtype.itemsize)
        label, groups = f"scan {source.count}", ceil_div(count, 64)
        plan.launch(
            Kernel(
                _FILE, "reduction", label, groups, cost, arguments, {**defines, **combination.defines(arithmetic)}, 64
            )
        )
        return target

    if shape[1] == 1:
        return walk(out)
    totals, carried = (plan.empty(shape, NATURAL_DTYPE[arithmetic]) for _ in range(2))
    return walk(out, scan(plan, walk(totals), 1, combination, carried))
