"""Plans the norms that work along a tensor's last dimensions."""

import enum
from pathlib import Path

from ..core.arguments import Read
from ..core.expression import Expression
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.view import View

_THREADS = 256
_MOST_HELD = 4


class Mode(enum.Enum):
    LAYER_NORM = enum.auto()
    RMS_NORM = enum.auto()
    SOFTMAX = enum.auto()
    SAFE_SOFTMAX = enum.auto()
    """Gives zeros, not NaN, for a row that is all minus infinity."""
    LOG_SOFTMAX = enum.auto()


def normalise_rows(
    plan: Plan,
    mode: Mode,
    source: View,
    length: int,
    out: View,
    value: Expression | None = None,
    epsilon: float = 0.0,
    kind: str = "norm",
) -> None:
    """A row is `length` consecutive positions."""
    if not source.count:
        return
    rows = source.count // length
    width = next(width for width in (16 // source.dtype.itemsize, 4, 1) if length % width == 0)
    runs = length // width
    # More loads per thread hide more latency, but a small tensor needs more threads per row to fill the device.
    loads_per_thread = _MOST_HELD if rows * runs >= 4096 * plan.adapter.compute_units else 2
    lanes = min(_THREADS, 1 << (ceil_div(runs, loads_per_thread) - 1).bit_length())
    lanes = max(lanes, min(8, 1 << (runs - 1).bit_length()))
    held = ceil_div(runs, lanes)
    kernel = Kernel(
        Path(__file__).with_name("rows.comp"),
        kind,
        f"{mode.name.lower().replace('_', ' ')} {rows}x{length}",
        groups=ceil_div(rows, _THREADS // lanes),
        cost=BYTE_COST * source.count * (source.dtype.itemsize + out.dtype.itemsize),
        arguments={"source": Read(source), "rows": rows, "row_length": length, "epsilon": float(epsilon)},
        defines={"MODE": mode.name, "LANES": lanes, "HELD": held if held <= _MOST_HELD else 0},
        threads=_THREADS,
        width=width,
    )
    plan.launch(kernel, out, value)
