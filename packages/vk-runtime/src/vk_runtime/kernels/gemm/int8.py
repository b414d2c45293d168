"""Linear layers in int8: when they may be, and their GEMM."""

import math

import torch

from ..core.expression import Expression
from ..core.kernel import BYTE_COST, LAUNCH_COST
from ..core.plan import Plan
from ..core.view import View
from . import cost_model, engines, scaling, tiles
from .cost_model import Problem
from .engines import Engine
from .gemm import gemm
from .loader import strided
from .quantize import KIND as QUANTIZING
from .quantize import LONGEST_ROW, Quantized, int8_loader, quantize

KIND = "int8 linear"
FEWEST_ROWS = 16  # with fewer, the time goes to reading the weight
_LARGEST_TEMPORARY = 512 << 20


def fastest_engine(plan: Plan) -> Engine | None:
    found = [engine for engine in engines.usable(plan, KIND, QUANTIZING) if engine.is_int8]
    return max(found, key=lambda engine: engines.speed(plan, engine), default=None)


def choose(plan: Plan, dtype: torch.dtype, problem: Problem, *, coarse: bool, stored: bool = False) -> Engine | None:
    """The int8 engine for a linear layer, or None if it is to be exact.

    A `coarse` weight already has so large an error that int8 adds little to it. A `stored` one is int8 and rotated.
    """
    setting, engine, (_, m, n, k) = engines.policy(plan), fastest_engine(plan), problem
    if not engine or setting == "off" or dtype.itemsize != 2 or m < FEWEST_ROWS or not n or not 0 < k <= LONGEST_ROW:
        return None
    if not stored and n * k > min(_LARGEST_TEMPORARY, plan.adapter.max_allocation // 2):
        return None
    if setting == "always":
        return engine
    if not coarse:
        return None

    def time(engine: Engine) -> float:
        estimate, _ = cost_model.choose(problem, tiles.in_use(plan, engine), engine, plan.adapter.compute_units)
        return estimate * engine.nominal_speed / engines.speed(plan, engine)

    # An exact GEMM decodes the weight too, so only the activations' pass and the launches count against int8.
    quantizing = BYTE_COST * 3 * m * k / plan.adapter.compute_units + LAUNCH_COST * (1 if stored else 2)
    rival = engines.choose(plan, dtype, "linear", problem.reuse, problem.operations)
    return engine if time(engine) + quantizing < time(rival) else None


def linear(plan: Plan, engine: Engine, source: View, weight: Quantized, out: View, epilogue: Expression | None) -> None:
    """`source` is [..., k]. It is rotated as the weight is, and layers that read it one after another share that."""
    *rows, k = source.shape
    codes, scales = plan.shared(
        source,
        weight.rotation,
        lambda: quantize(plan, strided(source), (1, math.prod(rows), k), weight.rotation)[:2],
    )
    _, m, padded_k = codes.shape
    descaled = scaling.descaled(epilogue, plan.reshape(scales, (*rows, 1)), weight.scales.select(0, 0))
    problem = Problem(1, m, out.shape[-1], padded_k)
    gemm(plan, engine, int8_loader(codes), int8_loader(weight.codes), problem, out, descaled, KIND)
