"""Plans group norm: statistics in two small steps, then an elementwise one that can fuse with its consumer."""

import math
from pathlib import Path

import torch

from ..core.arguments import Argument, Divisor, Read, Write
from ..core.expression import formula
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.view import View, channels_last_order

_THREADS = 256
_ACROSS = 8
_HERE = Path(__file__).parent


def group_norm(plan: Plan, image: View, groups: int, weight: View, bias: View, epsilon: float, out: View) -> None:
    """`image` is [batch, channels, ...], best stored with its channels last."""
    batch, channels, *spatial = image.shape
    positions = math.prod(spatial)
    width = next(width for width in (16 // image.dtype.itemsize, 4, 1) if channels % width == 0)
    strips = ceil_div(channels, _ACROSS * width)
    per_iteration = 4 * _THREADS // _ACROSS  # positions that a workgroup reads in one iteration of its loop
    # Positions are split into enough slabs to give each compute unit eight workgroups.
    wanted = ceil_div(8 * plan.adapter.compute_units, batch * strips)
    slab_positions = min(ceil_div(positions, wanted * per_iteration), 64) * per_iteration
    slabs = ceil_div(positions, slab_positions)
    extent: dict[str, Argument] = {"slabs": Divisor(slabs), "slab_positions": slab_positions, "positions": positions}

    moments = plan.empty((batch, channels, slabs), torch.complex64)
    source = Read(image.permute(channels_last_order(image.rank)))
    plan.launch(
        Kernel(
            _HERE / "channel_moments.comp",
            "norm",
            f"group norm moments {batch}x{channels}x{positions}",
            groups=batch * slabs * strips,
            cost=BYTE_COST * image.count * image.dtype.itemsize,
            arguments={
                "source": source,
                "moments": Write(moments),
                "strips": Divisor(strips),
                "channels": channels,
                **extent,
            },
            defines={"ACROSS": _ACROSS},
            threads=_THREADS,
            width=width,
        )
    )
    factors = plan.empty((2, batch, channels, *[1] * len(spatial)), torch.float32)
    plan.launch(
        Kernel(
            _HERE / "group_scales.comp",
            "norm",
            "group norm scales",
            groups=batch * groups,
            cost=BYTE_COST * 16 * moments.count,
            arguments={
                "moments": Read(moments),
                "weight": Read(weight.expand((batch, channels))),
                "bias": Read(bias.expand((batch, channels))),
                "factors": Write(factors),
                "group_channels": channels // groups,
                "all_channels": batch * channels,
                "epsilon": float(epsilon),
                **extent,
            },
            threads=_THREADS,
        )
    )
    plan.elementwise(
        out, formula("fma(x, scale, shift)", x=image, scale=factors.select(0, 0), shift=factors.select(0, 1))
    )
