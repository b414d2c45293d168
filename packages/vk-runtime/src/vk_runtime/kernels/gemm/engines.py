"""Engines: the instructions with which a device can multiply tiles, and which of them a GEMM gets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ...driver.adapter import Adapter
from ..core.plan import Plan
from ..core.source import Define
from .loader import CHUNK

_WORTH_SCALING = 192  # uses of each element, from which two more passes over an operand are repaid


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
    def defines(self) -> dict[str, Define]:
        """What the main loop and the loaders need to know of it. Loaders come after `#include HALVES`."""
        half = "DTYPE_bf16" if self.operand == torch.bfloat16 else "DTYPE_f16"
        return {"CHUNK": CHUNK, "HALF": half, "HALVES": Path(__file__).with_name("halves.glsl")}

    def scales(self, dtype: torch.dtype) -> bool:
        """Whether tensors of this dtype must first be brought into its range, as scaling.py does."""
        return (dtype, self.operand) == (torch.bfloat16, torch.float16)


FMA = Engine("fp32 FMA", torch.float32, 1, lambda adapter: True)
DOT2 = Engine("fp16 dot2", torch.float16, 2, lambda adapter: adapter.fp16_dot)
FP16_MATRIX = Engine("fp16 matrix cores", torch.float16, 5, lambda adapter: bool(adapter.matrix_shape), True)
BF16_MATRIX = Engine("bf16 matrix cores", torch.bfloat16, 5, lambda adapter: adapter.bf16_matrix, True)
ENGINES = (FMA, DOT2, BF16_MATRIX, FP16_MATRIX)


def choose(plan: Plan, dtype: torch.dtype, kind: str, uses: int = 0) -> Engine:
    """The fastest for operands of `dtype`. `uses` is how often each element of the less used one is multiplied.

    A caller that gives `uses` must scale its operands if the engine says so.
    """
    if kind in plan.target.portable_only:
        return FMA
    allowed = [
        engine
        for engine in ENGINES
        if engine.offered(plan.adapter)
        and (uses >= _WORTH_SCALING if engine.scales(dtype) else engine.operand in (dtype, torch.float32))
    ]
    return max(allowed, key=lambda engine: engine.nominal_speed)
