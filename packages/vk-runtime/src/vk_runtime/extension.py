"""The interface for packages that add kernels. Nothing else below `vk_runtime` is theirs to import.

A *planner* takes a `Plan` and an operator's arguments, with a `View` for each tensor, and adds steps to the plan:
elementwise formulas, a `Kernel` of its own, or a `gemm` over its own `Loader`. `planned` makes it a function on
tensors.
"""

from .backend.fallback import on_cpu
from .backend.planning import Planner, planned
from .backend.private import Operator, below_autograd
from .kernels.core.arguments import Argument, Divisor, Read
from .kernels.core.expression import Expression, Result, applied_to, formula
from .kernels.core.integers import ceil_div
from .kernels.core.kernel import BYTE_COST, Kernel
from .kernels.core.plan import Plan
from .kernels.core.source import Define
from .kernels.core.storage import FLOATS
from .kernels.core.view import Unsupported, View
from .kernels.gemm import engines, int8, scaling
from .kernels.gemm.cost_model import Problem
from .kernels.gemm.engines import Engine
from .kernels.gemm.gemm import gemm
from .kernels.gemm.loader import CHUNK, Loader, element_defines, is_aligned, lined_up, strided
from .kernels.gemm.quantize import Quantized, is_loadable, quantize

__all__ = [
    "BYTE_COST",
    "CHUNK",
    "FLOATS",
    "Argument",
    "Define",
    "Divisor",
    "Engine",
    "Expression",
    "Kernel",
    "Loader",
    "Operator",
    "Plan",
    "Planner",
    "Problem",
    "Quantized",
    "Read",
    "Result",
    "Unsupported",
    "View",
    "applied_to",
    "below_autograd",
    "ceil_div",
    "element_defines",
    "engines",
    "formula",
    "gemm",
    "int8",
    "is_aligned",
    "is_loadable",
    "lined_up",
    "on_cpu",
    "planned",
    "quantize",
    "scaling",
    "strided",
]
