"""Plans a product of two loaders."""

from pathlib import Path

import torch

from ..core.arguments import Argument, Divisor, Read
from ..core.expression import Expression, Result, substitute
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.view import View
from . import tiles
from .engines import Tile, engine_for, half_define, multiplier
from .loader import CHUNK, Loader
from .tiles import Problem

MOST_VECTOR_ROWS = 4
_BAND = 8
_HERE = Path(__file__).parent


def gemm(
    plan: Plan,
    a: Loader,
    b: Loader,
    problem: Problem,
    dtype: torch.dtype,
    out: View,
    value: Expression | None = None,
    kind: str = "linear",
    choice: tuple[Tile, int] | None = None,
) -> None:
    """Emits [batches, rows, columns] into `out`, by way of `value`.

    A 16-bit `dtype` allows both operands to be rounded to it, so each must fit its range. `choice` overrides the tile
    and the number of parts, for tuning.
    """
    if not out.count:
        return
    if not problem.depth:
        zero = plan.scalar(0.0)
        plan.elementwise(out, substitute(value or Result(), lambda leaf: zero if isinstance(leaf, Result) else leaf))
        return
    batches, rows, columns, depth = problem
    label = f"{kind} {f'{batches} of ' * (batches > 1)}{rows}x{columns}x{depth}"
    traffic = BYTE_COST * batches * depth * (rows * a.element_bytes + columns * b.element_bytes)
    arguments: dict[str, Argument] = {"rows": rows, "columns": columns, "depth": depth}
    arguments |= a.named_arguments("a") | b.named_arguments("b")
    defines = a.named_defines("a") | b.named_defines("b") | half_define(dtype)
    adapter = plan.adapter

    if rows <= MOST_VECTOR_ROWS and choice is None:
        lanes = 4 if depth <= 16 * CHUNK else 32
        while lanes < 256 and lanes * 2 * CHUNK <= depth and batches * columns * lanes < 4096 * adapter.compute_units:
            lanes *= 2
        across = -(-columns // (4 * 256 // lanes))
        arguments["tiles"] = Divisor(across)
        defines |= {"LANES": lanes, "ROWS": 1 << (rows - 1).bit_length()}
        plan.launch(Kernel(_HERE / "gemv.comp", kind, label, batches * across, traffic, arguments, defines), out, value)
        return

    engine = engine_for(plan, dtype, kind)
    tile, parts = choice or tiles.choose(problem, tiles.paces(plan, engine), engine, adapter.compute_units)[1:]
    chosen = multiplier(adapter, engine, tile, dtype)
    part_depth = -(-depth // (parts * tile.depth)) * tile.depth
    parts = -(-depth // part_depth)
    down, across = -(-rows // tile.rows), -(-columns // tile.columns)
    arguments |= {
        "tiles": Divisor(down * across),
        "band_tiles": Divisor(_BAND * across),
        "tiles_down": down,
        "batches": Divisor(batches),
        "part_depth": part_depth,
    }
    defines |= {"BAND": _BAND, "SHARED_QUADS": chosen.shared_quads, "RAGGED": depth % tile.depth > 0}
    operations = 2.0 * batches * down * tile.rows * across * tile.columns * depth
    widest = min(chosen.widest, 4) if parts > 1 else chosen.widest
    kernel = Kernel(
        _HERE / "gemm.comp",
        kind,
        f"{label} by {tile.rows}x{tile.columns}{f' in {parts} parts' * (parts > 1)}",
        groups=batches * down * across * parts,
        cost=operations / engine.value,
        arguments=arguments,
        defines=defines | chosen.defines,
        threads=chosen.threads,
        width=next(width for width in (widest, 4, 1) if columns % width == 0),
        subgroup_size=chosen.subgroup_size,
    )
    if parts == 1:
        plan.launch(kernel, out, value)
    else:
        plan.launch(kernel, partial := plan.empty((parts, out.count), torch.float32))
        _sum_parts(plan, partial, out, value, kind)


def _sum_parts(plan: Plan, partial: View, out: View, value: Expression | None, kind: str) -> None:
    width, threads = 1 if out.count % 4 else 4, 256
    kernel = Kernel(
        _HERE / "split_k_reduce.comp",
        kind,
        f"sum of {partial.shape[0]} parts of {out.count}",
        groups=-(-out.count // (threads * width)),
        cost=BYTE_COST * 4 * partial.count,
        arguments={"parts": Read(partial), "count": out.count, "part_count": partial.shape[0]},
        threads=threads,
        width=width,
    )
    plan.launch(kernel, out, value)
