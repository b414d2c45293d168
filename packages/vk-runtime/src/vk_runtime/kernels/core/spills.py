"""Keeps a card off the tiles for which its own compiler runs out of registers.

The defaults are checked on the compilers that we can run. This guards against all the others.
"""

from collections.abc import Callable, Hashable, Sequence

from ...driver.errors import VulkanError
from .plan import Plan


def first_in_registers[Choice: Hashable](
    plan: Plan, subject: Hashable, ranked: Sequence[Choice], probe: Callable[[Plan, Choice], None]
) -> Choice:
    """The first choice that does not spill, or else the one that spills least.

    `probe` plans a typical kernel with a choice. That is compiled, never launched, and once for each `subject`.
    """
    if not plan.adapter.reports_spills or len(ranked) == 1:
        return ranked[0]
    known: dict[Choice, float] = plan.target.facts.setdefault(("spills", subject), {})
    for choice in ranked:
        if choice not in known:
            probe(trial := Plan(plan.target), choice)
            try:
                known[choice] = plan.target.device.programs.spills(trial.steps[-1][0].code().shader)
            except VulkanError:  # it shows again at the launch, where it is dealt with
                known[choice] = 0
        if not known[choice]:
            return choice
    return min(ranked, key=known.__getitem__)
