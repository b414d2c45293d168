"""Lets operators that read the same tensor share what they make of it, as q, k and v share their quantised input.

The results hang on the tensor's storage, so they are freed with it. Callers hold the device's lock.
"""

from collections.abc import Hashable, Sequence

from torch import Tensor

from ..driver.capture import active
from ..driver.memory import Block
from ..kernels.core.plan import Plan
from .tensors import write_count


def _key(plan: Plan, tensor: Tensor, offsets: Sequence[int]) -> Hashable:
    """A graph is replayed on other contents, so it must hold the launches that make its own results."""
    assert plan.sharing is not None
    capture = active.capture
    return plan.sharing.key, offsets[plan.sharing.argument], write_count(tensor), capture and capture.start


def remember(plan: Plan, tensors: Sequence[Tensor], blocks: Sequence[Block], offsets: Sequence[int]) -> None:
    assert plan.sharing is not None
    tensor, results = tensors[plan.sharing.argument], [blocks[slot] for slot in plan.sharing.results]
    vars(tensor.untyped_storage())["vk_shared"] = _key(plan, tensor, offsets), results


def recall(plan: Plan, tensors: Sequence[Tensor], blocks: list[Block], offsets: Sequence[int]) -> slice | None:
    """Binds the remembered results, if they still hold, and returns the steps that this makes needless."""
    assert plan.sharing is not None
    tensor = tensors[plan.sharing.argument]
    key, results = vars(tensor.untyped_storage()).get("vk_shared", (None, ()))
    if key != _key(plan, tensor, offsets) or any(isinstance(block.form, Exception) for block in results):
        return None
    for slot, block in zip(plan.sharing.results, results, strict=True):
        blocks[slot] = block
    return plan.sharing.steps
