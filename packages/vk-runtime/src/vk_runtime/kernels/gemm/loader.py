"""Loaders: how a GEMM reads an operand, as rows that run along K, in chunks of eight elements.

A loader is a GLSL file that is included once for each operand, so it wraps every name of its own in OWN(), its
arguments (`args.OWN(base)`) and definitions too. It declares:

    struct OWN(Row);    OWN(Row) OWN(row)(uint batch, uint row);          // once, before the loop
    struct OWN(Chunk);  OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k);      // only loads, as it is a prefetch
    void OWN(decode)(OWN(Chunk) chunk, out float values[8]);
    uvec4 OWN(halves)(OWN(Chunk) chunk);    // the same by pack_half(); or HALVES_BY_DECODING(OWN())

`row` is always in range, and `k` is a multiple of 8 below K. Elements past K must decode to zero.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ..core.arguments import Argument, Index
from ..core.plan import Plan, Rearrange
from ..core.source import Define
from ..core.storage import storage
from ..core.view import Transposition, View

CHUNK = 8
_WORTH_A_COPY = 32  # uses of each element, from which it pays to line an operand up first


@dataclass(frozen=True)
class Loader:
    file: Path
    arguments: Mapping[str, Argument]
    defines: Mapping[str, Define] = field(default_factory=dict)
    element_bytes: float = 2.0
    span: int = 1
    """How many consecutive chunks share their scales. A thread that takes them together decodes those once."""

    def named_arguments(self, name: str) -> dict[str, Argument]:
        return {f"{name}_{key}": value for key, value in self.arguments.items()}

    def named_defines(self, name: str) -> dict[str, Define]:
        return {f"{name.upper()}_LOADER": self.file} | {f"{name}_{key}": value for key, value in self.defines.items()}


def element_defines(dtype: torch.dtype, aligned: bool) -> dict[str, Define]:
    """What elements.glsl needs."""
    name = storage(dtype).name
    return {"SIZE": dtype.itemsize, "DECODE": f"decode_{name}", "DTYPE": f"DTYPE_{name}", "ALIGNED": aligned}


def is_aligned(view: View) -> bool:
    """Whether each chunk along the last dimension is one aligned load."""
    unit = min(CHUNK, 16 // view.dtype.itemsize)
    steps = [stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size > 1]
    return view.strides[-1] == 1 and view.shape[-1] % CHUNK == 0 and not any(x % unit for x in (view.offset, *steps))


def strided(view: View, batch_rank: int = 0) -> Loader:
    """Reads [*batch, *rows, k], whatever its strides."""
    aligned = is_aligned(view)
    arguments: dict[str, Argument] = {
        "base": view,
        "batches": Index.of(view.shape[:batch_rank], view.strides[:batch_rank]),
        "rows": Index.of(view.shape[batch_rank:-1], view.strides[batch_rank:-1]),
    }
    if not aligned:
        arguments |= {"step": view.strides[-1], "k": view.shape[-1]}
    file = Path(__file__).with_name("strided.glsl")
    return Loader(file, arguments, element_defines(view.dtype, aligned), view.dtype.itemsize)


def lined_up(plan: Plan, view: View, uses: int, *, transposed: bool = False) -> View:
    """An operand, or its transpose, with K adjacent in memory where that is worth a copy."""
    if transposed:
        if view.whole and view.contiguous and view.shape[-2] % CHUNK == 0 and view.shape[-1] > 1:
            # It may be a weight, so it stays that way.
            raise Rearrange(view.slot, Transposition(view.shape[-2], view.shape[-1], view.dtype.itemsize))
        view = view.move(-2, -1)
    if is_aligned(view) or view.shape[-1] % CHUNK or uses < _WORTH_A_COPY:
        return view
    return plan.elementwise(plan.empty(view.shape, view.dtype), view)
