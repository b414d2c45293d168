"""The runtime's rope and adaptive norms, as the backend "vulkan" in comfy-kitchen's registry."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

from comfy_kitchen import registry
from comfy_kitchen.backends.eager.rope import check_rope_inplace
from comfy_kitchen.constraints import FunctionConstraints, ParamConstraint

from vk_runtime import fused
from vk_runtime.extension import FLOATS

NAME = "vulkan"


class Entry(NamedTuple):
    """comfy-kitchen passes arguments by name. Here they are in the order in which the operator takes them."""

    operator: Callable[..., Any]
    subjects: tuple[str, ...]
    """Those that it transforms."""
    others: tuple[str, ...]


def _entries() -> dict[str, Entry]:
    table = {
        "adaln": Entry(fused.adaptive_layer_norm, ("x",), ("scale", "shift", "eps")),
        "rms_adaln": Entry(fused.adaptive_rms_norm, ("x",), ("scale", "shift", "eps")),
    }
    for pairing, suffix in itertools.product(("", "_split_half"), ("", "_")):
        rope = fused.Rope(halves=bool(pairing), in_place=bool(suffix))
        gains = ("q_scale", "k_scale", "epsilon", "rot_dim")
        table |= {
            f"apply_rope{pairing}1{suffix}": Entry(rope.one, ("x",), ("freqs_cis",)),
            f"apply_rope{pairing}{suffix}": Entry(rope.two, ("xq", "xk"), ("freqs_cis",)),
            f"rms_rope{pairing}1{suffix}": Entry(rope.one, ("x",), ("freqs_cis", "scale", "epsilon")),
            f"rms_rope{pairing}{suffix}": Entry(rope.two_normalised, ("q", "k"), ("freqs_cis", *gains)),
        }
    return table


def _function(name: str, entry: Entry) -> Callable[..., Any]:
    """What we refuse, or do not know, goes to comfy-kitchen's own definition, whose operators run on the GPU."""
    known = (*entry.subjects, *entry.others)

    def function(*args: Any, **arguments: Any) -> Any:
        names = known[: len(arguments)]
        if not args and arguments.keys() == set(names):
            if name.endswith("_"):
                others = [arguments[key] for key in names[len(entry.subjects) :] if hasattr(arguments[key], "shape")]
                check_rope_inplace(*(arguments[key] for key in entry.subjects), readonly=others)
            with suppress(fused.Unsupported):
                return entry.operator(*map(arguments.get, names))
        return registry.get_implementation(name, "eager")(*args, **arguments)

    return function


def register() -> None:
    table = _entries()
    floats = ParamConstraint(dtypes=frozenset(FLOATS))
    registry.register(
        NAME,
        SimpleNamespace(**{name: _function(name, entry) for name, entry in table.items()}),
        {
            name: FunctionConstraints(params={entry.subjects[0]: floats}, default_devices=frozenset({"vk"}))
            for name, entry in table.items()
        },
    )
    registry.set_priority([NAME, "eager"])
