"""Plans window.comp. Interpolation and pooling are separable, so each is one pass for each dimension."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.arguments import Argument, Index, Read, Write
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel, access
from ..core.notation import glsl
from ..core.plan import Plan
from ..core.storage import NATURAL_DTYPE, storage
from ..core.view import Unsupported, View, stride_order
from ..reduction.reduce import MAXIMUM, SUM
from .picks import FOLDER, THREADS

_WIDEST = 1 << 15  # a thread walks its window alone


@dataclass(frozen=True)
class Windows:
    """One for each output position along a dimension, all inside the source."""

    starts: Tensor
    sizes: Tensor
    weights: Tensor | None = None
    """[window, tap], or [window, 1] for equal ones. Without weights, each window gives its largest element."""
    dilation: int = 1


def slide(plan: Plan, source: View, dim: int, windows: Windows, out: View, argmax: View | None = None) -> View:
    """`argmax`, of int32, receives the place along the dimension of each largest element."""
    if not out.count:
        return out
    if (widest := int(windows.sizes.max())) > _WIDEST:
        raise Unsupported(f"a window passes {_WIDEST} elements")
    order, stored = stride_order(out.strides), storage(source.dtype)
    only = [int(other == dim) for other in range(out.rank)]
    base = source.strided(out.shape, [stride * (other != dim) for other, stride in enumerate(source.strides)])
    base, window = base.permute(order), out.strided(out.shape, only).permute(order)
    width = 4 if access(base, 4) == "ADJACENT" and source.strides[dim] % 4 == 0 else 1
    arguments: dict[str, Argument] = {
        "source": source,
        "spans": Read(plan.table(torch.stack([windows.starts, windows.sizes], 1).int())),
        "count": out.count,
        "base": Index.of(base.shape, base.strides),
        "window": Index.of(window.shape, window.strides),
        "stride": source.strides[dim],
        "dilation": windows.dilation,
    }
    is_max = windows.weights is None
    if windows.weights is not None:
        taps = windows.weights.shape[1]
        arguments["weights"] = Read(plan.table(windows.weights.to(NATURAL_DTYPE[stored.arithmetic])))
        arguments["weight_strides"] = [taps, int(taps > 1)]
    if argmax:
        arguments["argmax"] = Write(argmax.permute(order))
    kernel = Kernel(
        FOLDER / "window.comp",
        kind="indexing",
        label=f"{'pool' if is_max else 'resample'} {out.count}x{widest}",
        groups=ceil_div(out.count, THREADS * width),
        cost=BYTE_COST * out.count * (widest + 1) * source.dtype.itemsize,
        arguments=arguments,
        defines={
            "MAX_POOL": is_max,
            "HAS_ARGMAX": argmax is not None,
            "SIZE": source.dtype.itemsize,
            "DECODE": f"decode_{stored.name}",
            "IDENTITY": (MAXIMUM if is_max else SUM).defines(stored.arithmetic)["IDENTITY"],
            "UPDATE": glsl("x > a or isnan(x)" if is_max else "a + weight * x", stored.arithmetic),
        },
        width=width,
        result=stored.arithmetic,
    )
    plan.launch(kernel, out.permute(order))
    return out
