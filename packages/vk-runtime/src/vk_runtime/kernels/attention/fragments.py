"""How a device lays cooperative matrices out over a subgroup's threads. Drivers do not say, so a kernel looks."""

from pathlib import Path
from typing import NamedTuple

import torch

from ..core.kernel import Kernel
from ..core.plan import Plan
from ..gemm.engines import Engine
from ..gemm.workgroup import coopmat_defines, matrix_shape, staging


class FragmentLayout(NamedTuple):
    accumulator_is_a: bool
    """An accumulator can become an A fragment element by element."""
    row_slots: tuple[int, ...]
    """For each element of an accumulator, a number that it shares with those that lie in its row in every thread."""


def layout(plan: Plan, engine: Engine) -> FragmentLayout:
    facts = plan.target.facts
    if ("fragment layout", engine) not in facts:
        facts["fragment layout", engine] = _probe(Plan(plan.target), engine)
    return facts["fragment layout", engine]


def _probe(plan: Plan, engine: Engine) -> FragmentLayout:
    shape, threads = matrix_shape(plan.adapter, engine), plan.adapter.matrix_subgroup_size
    quads, strip = staging(shape, 1)
    defines = engine.defines | coopmat_defines(plan.adapter, engine) | strip | {"SHARED_QUADS": quads}
    file, found = (
        Path(__file__).with_name("layout_probe.comp"),
        plan.empty((threads, 2, shape.m * shape.n), torch.int32),
    )
    plan.launch(Kernel(file, "probe", "layout probe", 1, 0.0, {}, defines, threads, subgroup_size=threads), found)
    accumulator, a = (plan.fetch(found) - 1).unbind(1)
    length = int((accumulator[0] >= 0).sum())
    if not length:  # a simulated card, which executes nothing
        return FragmentLayout(False, tuple(range(shape.m * shape.n // threads)))
    rows = [tuple(element) for element in (accumulator[:, :length] // shape.n).T.tolist()]
    return FragmentLayout(accumulator.equal(a), tuple(map(list(dict.fromkeys(rows)).index, rows)))
