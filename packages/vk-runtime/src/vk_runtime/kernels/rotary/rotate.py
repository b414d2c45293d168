"""Plans the rotation of queries and keys, with the RMS norm that often comes before it."""

from pathlib import Path
from typing import NamedTuple

from ..core.arguments import Argument, Divisor, Read
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.storage import require_floats
from ..core.view import Unsupported, View

_THREADS = 256


class Norm(NamedTuple):
    gain: View
    epsilon: float


def rotate(plan: Plan, source: View, matrices: View, out: View, halves: bool, norm: Norm | None = None) -> None:
    """`source` is [..., length], and `matrices` broadcasts to [..., length / 2, 2, 2]. `out` may be `source`.

    Element i is paired with its neighbour or, with `halves`, with element i + length / 2.
    """
    for view in (source, matrices, *([norm.gain] if norm else [])):
        require_floats(view.dtype)
    if not source.rank or not source.count or source.shape[-1] % (2 if halves else 4):
        raise Unsupported("rows that do not divide into two runs of pairs")
    *outer, length = source.shape
    half = length // 2
    width = next(width for width in (16 // source.dtype.itemsize, 4, 2, 1) if half % width == 0)
    lanes = half // width
    if norm:
        lanes = 1 << (lanes - 1).bit_length()
        if lanes > _THREADS or norm.gain.shape != (length,):
            raise Unsupported("a norm over more than one head")

    # Rows that share their matrices, as the heads of a token do, go to neighbouring threads and so share a cache.
    matrices = matrices.expand((*outer, half, 2, 2))
    order = sorted(range(len(outer)), key=lambda dim: (matrices.strides[dim] == 0, -source.strides[dim]))
    source, out = (view.permute([*order, len(outer)]) for view in (source, out))
    rows = source.count // length
    arguments: dict[str, Argument] = {
        "source": Read(source),
        "matrices": Read(matrices.permute([*order, *range(len(outer), matrices.rank)])),
        "rows": rows,
        "half_length": half,
        "lanes": Divisor(lanes),
    }
    if norm:
        arguments |= {"gain": Read(norm.gain.expand(source.shape)), "epsilon": float(norm.epsilon)}
    kernel = Kernel(
        Path(__file__).with_name("rotate.comp"),
        "rope",
        f"{'rms ' if norm else ''}rope {rows}x{length}",
        groups=ceil_div(rows * lanes, _THREADS),
        cost=BYTE_COST * source.count * 3 * source.dtype.itemsize,
        arguments=arguments,
        defines={"HALVES": halves, "NORM": bool(norm), "LANES": lanes if norm else 0},
        threads=_THREADS,
        width=width,
    )
    plan.launch(kernel, out)
