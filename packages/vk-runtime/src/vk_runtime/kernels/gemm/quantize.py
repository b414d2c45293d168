"""Rotates rows and quantises them to int8, for the int8 engines.

Multiplying both operands by the same orthogonal matrix leaves their product as it is, and spreads each outlier over a
whole group. One scale then serves a row, and the GEMM's main loop needs none. The matrix is ConvRot's, so weights from
such files need no pass at all.
"""

from pathlib import Path
from typing import NamedTuple

import torch

from ..core.arguments import Argument, Divisor, Index, Write
from ..core.expression import Expression
from ..core.integers import ceil_div, round_up
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.source import Define
from ..core.view import View
from .engines import FMA
from .loader import Loader

KIND = "quantize"
LONGEST_ROW = 32768  # a workgroup holds a row in its registers
SEGMENT = 16
"""The elements that a thread rotates, and the bytes that an int8 engine loads, at once."""
_TAIL_GROUP = 64
_FEWEST_THREADS, _MOST_LANES = 128, 256
_HERE = Path(__file__).parent


class Quantized(NamedTuple):
    codes: View
    """[batch, rows, k]: int8, with each row aligned to a segment, and padded with zeros to whole groups."""
    scales: View
    """[batch, rows], or one for every few rows. Codes times scale give the rotated row."""
    rotation: int
    """The size of a group: a power of four. What groups of 256 leave over is rotated in groups of 64."""


def quantize(
    plan: Plan,
    source: Loader,
    shape: tuple[int, int, int],
    rotation: int = 256,
    *,
    epilogue: Expression | None = None,
    rows_per_scale: int = 1,
    mean: Loader | None = None,
    multiple: int = SEGMENT,
) -> Quantized:
    """`shape` is (batches, rows, k), and k is padded to a `multiple`.

    The scales pass through `epilogue`. `mean` has one row for each batch, which is subtracted first.
    """
    batches, rows, k = shape
    padded = round_up(k, max(min(rotation, _TAIL_GROUP), multiple))
    # A second round hides the latency of the first, where that leaves threads enough.
    rounds = max(ceil_div(padded, SEGMENT * _MOST_LANES), 2 if padded > SEGMENT * _FEWEST_THREADS else 1)
    lanes = round_up(ceil_div(padded, SEGMENT * rounds), ceil_div(rotation, SEGMENT))
    group_rows = round_up(max(1, _FEWEST_THREADS // lanes), rows_per_scale)
    codes = plan.empty((batches, rows, padded), torch.int8)
    scales = plan.empty((batches, ceil_div(rows, rows_per_scale)), torch.float32)
    row_groups = ceil_div(rows, group_rows)

    arguments: dict[str, Argument] = {"rows": rows, "k": k, "row_words": padded // 4, "groups": Divisor(row_groups)}
    defines: dict[str, Define] = {
        **FMA.defines,
        "LANES": lanes,
        "ROUNDS": rounds,
        "STAGES": rotation.bit_length() // 2,
        "ROWS_PER_SCALE": rows_per_scale,
        "PADDED": k < SEGMENT * lanes * rounds,
        "SHORT_TAIL": padded % rotation > 0,
        "CENTRED": mean is not None,
    }
    for name, loader in {"source": source, "mean": mean}.items():
        if loader:
            arguments |= loader.named_arguments(name)
            defines |= loader.named_defines(name)
    kernel = Kernel(
        _HERE / "quantize.comp",
        KIND,
        f"quantize {batches * rows}x{k} from {source.element_bytes * 8:.2g} bits",
        groups=batches * row_groups,
        cost=BYTE_COST * codes.count * (1 + source.element_bytes),
        arguments=arguments | {"codes": Write(codes)},
        defines=defines,
        threads=group_rows * lanes,
    )
    plan.launch(kernel, scales, epilogue)
    return Quantized(codes, scales, rotation)


def is_loadable(codes: View) -> bool:
    """Whether an int8 engine can read these rows where they lie."""
    steps = (codes.offset, codes.shape[-1], *codes.strides[:-1])
    return codes.dtype == torch.int8 and codes.strides[-1] == 1 and not any(step % SEGMENT for step in steps)


def int8_loader(codes: View) -> Loader:
    """Reads [*batch, rows, k]."""
    assert is_loadable(codes)
    batches = Index.of(codes.shape[:-2], codes.strides[:-2])
    return Loader(_HERE / "int8.glsl", {"base": codes, "batches": batches, "pitch": codes.strides[-2]}, element_bytes=1)
