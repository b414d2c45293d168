"""The backend "vulkan" in comfy-kitchen's registry."""

import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from comfy_kitchen import registry
from comfy_kitchen.backends.eager.rope import check_rope_inplace
from comfy_kitchen.constraints import FunctionConstraints, ParamConstraint

from comfyui_vulkan.kitchen.planners import Rope, adaptive_norm
from vk_runtime.backend.planning import Planner, planned
from vk_runtime.kernels.core.storage import FLOATS
from vk_runtime.kernels.core.view import Unsupported
from vk_runtime.kernels.norm.rows import Mode

NAME = "vulkan"


def _planners() -> dict[str, tuple[Planner, tuple[str, ...]]]:
    """Each function's planner, and the arguments that it transforms."""
    table: dict[str, tuple[Planner, tuple[str, ...]]] = {
        "adaln": (functools.partial(adaptive_norm, Mode.LAYER_NORM), ("x",)),
        "rms_adaln": (functools.partial(adaptive_norm, Mode.RMS_NORM), ("x",)),
    }
    for pairing, suffix in itertools.product(("", "_split_half"), ("", "_")):
        rope = Rope(halves=bool(pairing), in_place=bool(suffix))
        table |= {
            f"apply_rope{pairing}1{suffix}": (rope.one, ("x",)),
            f"apply_rope{pairing}{suffix}": (rope.two, ("xq", "xk")),
            f"rms_rope{pairing}1{suffix}": (rope.one, ("x",)),
            f"rms_rope{pairing}{suffix}": (rope.two_normalised, ("q", "k")),
        }
    return table


def _function(name: str, planner: Planner, subjects: tuple[str, ...]) -> Callable[..., Any]:
    """What the kernels refuse goes to comfy-kitchen's own definition, whose operators run on the GPU one by one."""
    fused, in_place = planned(planner), name.endswith("_")

    def function(**arguments: Any) -> Any:
        if in_place:
            others = [value for key, value in arguments.items() if key not in subjects and hasattr(value, "shape")]
            check_rope_inplace(*(arguments[key] for key in subjects), readonly=others)
        try:
            return fused(**arguments)
        except Unsupported:
            return registry.get_implementation(name, "eager")(**arguments)

    return function


def register() -> None:
    table = _planners()
    floats = ParamConstraint(dtypes=frozenset(FLOATS))
    registry.register(
        NAME,
        SimpleNamespace(**{name: _function(name, *entry) for name, entry in table.items()}),
        {
            name: FunctionConstraints(params={subjects[0]: floats}, default_devices=frozenset({"vk"}))
            for name, (_, subjects) in table.items()
        },
    )
    registry.set_priority([NAME, "eager"])
