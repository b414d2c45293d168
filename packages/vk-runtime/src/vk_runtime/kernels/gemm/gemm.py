"""Plans a GEMM of two loaders."""

from pathlib import Path

import torch

from ..core import spills
from ..core.arguments import Argument, Divisor, Read
from ..core.expression import Expression, applied_to
from ..core.integers import ceil_div, round_up
from ..core.kernel import BYTE_COST, Kernel
from ..core.plan import Plan
from ..core.source import Define
from ..core.view import View
from . import cost_model, tiles
from .cost_model import Problem, Schedule
from .engines import Engine
from .loader import CHUNK, Loader, strided
from .quantize import int8_loader
from .workgroup import Tile, for_tile

MOST_GEMV_ROWS = 4
_SWIZZLE = 8  # tiles along M that run together
_HERE = Path(__file__).parent


def gemm(
    plan: Plan,
    engine: Engine,
    a: Loader,
    b: Loader,
    problem: Problem,
    out: View,
    epilogue: Expression | None = None,
    kind: str = "linear",
    schedule: Schedule | None = None,
) -> None:
    """Computes [batches, m, n] into `out`, by way of `epilogue`.

    Both operands must fit the range of the engine's. `schedule` overrides the cost model, for tuning.
    """
    if not out.count:
        return
    if not problem.k:
        plan.elementwise(out, applied_to(epilogue, plan.scalar(0.0)))
        return
    batches, m, n, k = problem
    label = f"{kind} {f'{batches} of ' * (batches > 1)}{m}x{n}x{k}"
    arguments = {"m": m, "n": n, "k": k} | a.named_arguments("a") | b.named_arguments("b")
    defines = a.named_defines("a") | b.named_defines("b") | engine.defines
    if m <= MOST_GEMV_ROWS and schedule is None and not engine.is_int8:
        traffic = BYTE_COST * batches * k * (m * a.element_bytes + n * b.element_bytes)
        plan.launch(
            _gemv(plan, problem, b.span if k % (b.span * CHUNK) == 0 else 1, kind, label, traffic, arguments, defines),
            out,
            epilogue,
        )
        return

    tile, splits = schedule or _schedule(plan, engine, problem)
    workgroup = for_tile(plan.adapter, engine, tile)
    split_k = round_up(ceil_div(k, splits), tile.k)
    splits, tiles_m, tiles_n = ceil_div(k, split_k), ceil_div(m, tile.m), ceil_div(n, tile.n)
    arguments |= {
        "tiles": Divisor(tiles_m * tiles_n),
        "swizzle_tiles": Divisor(_SWIZZLE * tiles_n),
        "tiles_m": tiles_m,
        "batches": Divisor(batches),
        "split_k": split_k,
    }
    defines |= {"SWIZZLE": _SWIZZLE, "SHARED_QUADS": workgroup.shared_quads, "RAGGED_K": k % tile.k > 0}
    defines["LEAN"] = plan.adapter.few_registers and not engine.matrix_cores and a.element_bytes == 4
    widest = min(workgroup.widest_store, 4) if splits > 1 else workgroup.widest_store
    kernel = Kernel(
        _HERE / "gemm.comp",
        kind,
        f"{label} by {tile.m}x{tile.n}{f', split-K {splits}' * (splits > 1)}",
        groups=batches * tiles_m * tiles_n * splits,
        cost=2.0 * batches * tiles_m * tile.m * tiles_n * tile.n * k / engine.nominal_speed,
        arguments=arguments,
        defines=defines | workgroup.defines,
        threads=workgroup.threads,
        width=next(width for width in (widest, 4, 1) if n % width == 0),
        subgroup_size=workgroup.subgroup_size,
    )
    if splits == 1:
        plan.launch(kernel, out, epilogue)
    else:
        plan.launch(kernel, partials := plan.empty((splits, out.count), torch.float32))
        plan.launch(_split_k_reduction(partials, kind), out, epilogue)


def _schedule(plan: Plan, engine: Engine, problem: Problem) -> Schedule:
    """The quickest by the cost model, of those whose tile does not spill."""

    def probe(trial: Plan, tile: Tile) -> None:
        size = 1024
        operand = (int8_loader if engine.is_int8 else strided)(trial.empty((size, size), engine.operand))
        out = trial.empty((size, size), torch.float16)
        gemm(trial, engine, operand, operand, Problem(1, size, size, size), out, schedule=Schedule(tile))

    costs, units = tiles.in_use(plan, engine), plan.adapter.compute_units
    timed = [cost_model.choose(problem, {tile: cost}, engine, units) for tile, cost in costs.items()]
    ranked = {schedule.tile: schedule for _, schedule in sorted(timed, key=lambda option: option[0])}
    return ranked[spills.first_in_registers(plan, engine, list(ranked), probe)]


def _gemv(
    plan: Plan,
    problem: Problem,
    span: int,
    kind: str,
    label: str,
    cost: float,
    arguments: dict[str, Argument],
    defines: dict[str, Define],
) -> Kernel:
    (batches, m, n, k), threads = problem, 256
    if plan.adapter.few_registers:  # a span's chunks and each row of A are all held at once
        span = min(span, 2 if m == 1 else 1)
    lanes = 4 if k <= 16 * CHUNK else 32
    while (
        lanes < threads
        and lanes * span * 2 * CHUNK <= k
        and batches * n * lanes * ceil_div(span, 2) < 4096 * plan.adapter.compute_units
    ):
        lanes *= 2
    tiles_n = ceil_div(n, 4 * threads // lanes)
    return Kernel(
        _HERE / "gemv.comp",
        kind,
        label,
        groups=batches * tiles_n,
        cost=cost,
        arguments=arguments | {"tiles": Divisor(tiles_n)},
        defines=defines | {"SPAN": span, "LANES": lanes, "TILE_M": 1 << (m - 1).bit_length()},
        threads=threads,
    )


def _split_k_reduction(partials: View, kind: str) -> Kernel:
    splits, count = partials.shape
    width, threads = 1 if count % 4 else 4, 256
    return Kernel(
        _HERE / "split_k_reduce.comp",
        kind,
        f"split-K reduction {splits}x{count}",
        groups=ceil_div(count, threads * width),
        cost=BYTE_COST * 4 * partials.count,
        arguments={"partials": Read(partials), "count": count, "splits": splits},
        threads=threads,
        width=width,
    )
