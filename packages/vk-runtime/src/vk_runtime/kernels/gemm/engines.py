"""Engines: the instructions with which a device can multiply tiles, and which of them a GEMM gets."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ...driver.adapter import Adapter
from ...driver.errors import VulkanUnavailable
from ..core.kernel import BYTE_COST, LAUNCH_COST
from ..core.plan import Plan
from ..core.source import Define
from .loader import CHUNK

POLICIES = ("auto", "always", "off")
MANY_USES = 192
"""From this many uses of each element, two more passes that scale an operand are repaid."""
_SCALING_BYTES, _SCALING_LAUNCHES = 4, 6  # for each `uses` operations, and in all
_MARGIN = 1.15  # by which an engine must lead to make up for scaling its operands, and again for fp16 partial sums


@dataclass(frozen=True, eq=False)
class Engine:
    name: str
    operand: torch.dtype
    """What A and B are rounded to."""
    nominal_speed: float
    """Relative to fp32 FMA, on a typical card that has it."""
    offered: Callable[[Adapter], bool] = field(repr=False)
    matrix_cores: bool = False

    @property
    def family(self) -> str:
        """Engines that differ only in their kind of 16-bit float share their tuning."""
        return self.name.replace("bf16", "fp16")

    @property
    def is_int8(self) -> bool:
        return self.operand == torch.int8

    @property
    def defines(self) -> dict[str, Define]:
        """What loaders need to know of it. They come after `#include HALVES`."""
        half = "DTYPE_bf16" if self.operand == torch.bfloat16 else "DTYPE_f16"
        return {"CHUNK": CHUNK, "HALF": half, "HALVES": Path(__file__).with_name("halves.glsl"), "INT8": self.is_int8}

    def scales(self, dtype: torch.dtype) -> bool:
        """Whether tensors of this dtype must first be brought into its range, as scaling.py does."""
        return self is PACKED_FP16 or (dtype, self.operand) == (torch.bfloat16, torch.float16)


FMA = Engine("fp32 FMA", torch.float32, 1, lambda adapter: True)
PACKED_FP16 = Engine("packed fp16", torch.float16, 1.7, lambda adapter: adapter.packed_fp16)
DOT2 = Engine("fp16 dot2", torch.float16, 2, lambda adapter: adapter.fp16_dot)
DOT4 = Engine("int8 dot4", torch.int8, 3, lambda adapter: adapter.int8_dot)
FP16_MATRIX = Engine("fp16 matrix cores", torch.float16, 5, lambda adapter: bool(adapter.matrix_shape), True)
BF16_MATRIX = Engine("bf16 matrix cores", torch.bfloat16, 5, lambda adapter: adapter.bf16_matrix, True)
INT8_MATRIX = Engine("int8 matrix cores", torch.int8, 8, lambda adapter: bool(adapter.int8_matrix_shape), True)
ENGINES = (FMA, PACKED_FP16, DOT2, DOT4, BF16_MATRIX, FP16_MATRIX, INT8_MATRIX)


def policy_from_environment(default: str) -> str:
    setting = os.environ.get("VKRT_INT8", "").strip().lower() or default
    if setting not in POLICIES:
        raise VulkanUnavailable(f"VKRT_INT8 is {setting!r}; it must be one of {', '.join(POLICIES)}.")
    return setting


def policy(plan: Plan) -> str:
    """How far accuracy may be traded for speed. `off` also rules out the fp16 sums of the packed fp16 engine."""
    return plan.target.policy or policy_from_environment("off")


def speed(plan: Plan, engine: Engine) -> float:
    """Relative to fp32 FMA: as timed on this device, or else its nominal speed."""
    timed = plan.target.speeds
    if engine.name in timed and FMA.name in timed:
        return timed[engine.name] / timed[FMA.name]
    # Many cards list fp16 arithmetic and run it no faster than fp32, so only a timing speaks for it.
    return 0.0 if engine is PACKED_FP16 else engine.nominal_speed


def usable(plan: Plan, *kinds: str) -> list[Engine]:
    """Those that the device offers, less any that has failed: in one of these kinds of kernel, or altogether."""
    failed = {name for name, kind in plan.target.dropped if kind is None or kind in kinds}
    shape = plan.adapter.matrix_shape
    if "attention" in kinds and shape and shape.n != shape.k:  # as on Arc A, where scores cannot become an A fragment
        failed |= {FP16_MATRIX.name, BF16_MATRIX.name}
    return [
        engine for engine in ENGINES if engine is FMA or (engine.offered(plan.adapter) and engine.name not in failed)
    ]


def merit(plan: Plan, engine: Engine, dtype: torch.dtype) -> float:
    """Its speed, less the margins by which it must lead."""
    return speed(plan, engine) / _MARGIN ** (engine.scales(dtype) + (engine is PACKED_FP16))


def _packed_fp16_pays(plan: Plan, uses: int, operations: float | None) -> bool:
    """Its lead over fp32 is small, so a small problem loses more to scaling the operands than it gains."""
    if policy(plan) == "off" or not (lead := speed(plan, PACKED_FP16)):
        return False
    if operations is None or plan.adapter.kind == "cpu":
        return True
    passes = _SCALING_BYTES * BYTE_COST * operations / uses
    return operations * (1 - 1 / lead) > passes + _SCALING_LAUNCHES * LAUNCH_COST * plan.adapter.compute_units


def choose(plan: Plan, dtype: torch.dtype, kind: str, uses: int = 0, operations: float | None = None) -> Engine:
    """The fastest for float operands. `uses` is how often each element of the less used one is multiplied.

    A caller that gives `uses` must scale its operands if the engine says so. Without `operations` the problem is large.
    """

    def allowed(engine: Engine) -> bool:
        if dtype.itemsize == 2 and engine.scales(dtype):
            return uses >= MANY_USES and (engine is not PACKED_FP16 or _packed_fp16_pays(plan, uses, operations))
        return engine.operand in (dtype, torch.float32)

    return max(filter(allowed, usable(plan, kind)), key=lambda engine: merit(plan, engine, dtype))
