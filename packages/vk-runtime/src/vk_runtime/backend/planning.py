"""Turns a planner into a function on tensors: plan once for each signature, then only launch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..driver.memory import NOWHERE, Block
from ..kernels.core.plan import Number, Plan, Rearrange
from ..kernels.core.view import Transposition, Unsupported, View
from . import devices, sharing
from .devices import OFFSET_BITS, Form, Gpu
from .tensors import BLOCKS, LARGE, OFFSET_MASK, Oversized, adopt, block_of, claim, is_ours, is_oversized, note_write

Planner = Callable[..., Any]
"""Takes a Plan and the operator's arguments, with a View for each tensor. Returns a View, several, or None."""

_MOST_PLANS = 2048
_NUMBERS = frozenset({bool, int, float, complex})
_layouts = object()
"""Replaced after each rearrangement, so that a call can tell whether the blocks that it looked up are still current."""


@dataclass(frozen=True, slots=True)
class _Output:
    slot: int
    form: Form | None = None
    """None where the operator returns one of its arguments."""
    description: bytes = b""


@dataclass(frozen=True, slots=True)
class _Planned:
    plan: Plan
    gpu: Gpu
    outputs: list[_Output]
    single: bool
    scratch: list[int]
    """The slots of its large temporary buffers."""
    written: list[int]
    """The slots of the arguments that it changes."""


class _Call:
    """One call's arguments, split into what selects a plan and what the plan is launched on."""

    __slots__ = ("blocks", "key", "layouts", "numbers", "offsets", "tensors")

    def __init__(self) -> None:
        self.layouts = _layouts
        self.key: list[Any] = [torch.get_default_dtype()]  # which factories and type promotion depend on
        self.tensors: list[Tensor] = []
        self.blocks: list[Block] = []
        self.offsets: list[int] = []
        self.numbers: list[complex] = []

    def add(self, values: Any, late_numbers: bool) -> None:
        key = self.key
        for value in values:
            kind = type(value)
            if kind in _NUMBERS:
                if late_numbers:
                    key.append(kind)
                    self.numbers.append(value)
                else:
                    key += (kind, value)
            elif kind is list or kind is tuple:
                if value and type(value[0]) is int:
                    key.append(tuple(value))
                else:
                    key.append(len(value))
                    self.add(value, False)
            elif value is not None and isinstance(value, Tensor):
                address = value.data_ptr()
                block = BLOCKS.get(address >> OFFSET_BITS)
                if block is None or (form := block.form).__class__ is not Form:
                    self._add_unusual(value, late_numbers)
                    continue
                low = address & form.mask
                key += (value.size(), value.stride(), value.dtype, form, low, block.nbytes)
                self.tensors.append(value)
                self.blocks.append(block)
                self.offsets.append((address & OFFSET_MASK) - low)
            else:
                key.append(value)

    def _add_unusual(self, tensor: Tensor, late_numbers: bool) -> None:
        if is_ours(tensor):
            if tensor.numel() and is_oversized(tensor):
                raise Oversized
            self.key += (tensor.size(), tensor.stride(), tensor.dtype, tensor.device)
            self.tensors.append(tensor)
            self.blocks.append(NOWHERE)
            self.offsets.append(0)
        elif tensor.dim() or not tensor.is_cpu:
            raise _mixed_devices(devices.NAME, tensor.device)
        elif late_numbers:
            self.key.append(tensor.dtype)
            self.numbers.append(tensor.item())
        else:
            self.key += (tensor.dtype, tensor.item())


def _mixed_devices(one: object, other: object) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {one} and {other}!"
    )


def planned(planner: Planner, *, late_numbers: bool = False) -> Callable[..., Any]:
    """The function raises Unsupported where its planner does.

    With `late_numbers`, a number that is not in a list reaches the planner as a Number, and selects no plan.
    """
    plans: dict[tuple[Any, ...], _Planned | Exception] = {}
    devices.on_change(plans.clear)

    @functools.wraps(planner)
    def run(*args: Any, **kwargs: Any) -> Any:
        call = _Call()
        call.add(args, late_numbers)
        if kwargs:
            call.key += kwargs
            call.add(kwargs.values(), late_numbers)
        key = tuple(call.key)
        entry = plans.get(key)
        if entry is None:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            try:
                entry = _plan(planner, call, args, kwargs, late_numbers)
            except (Unsupported, Rearrange) as refusal:
                entry = refusal.with_traceback(None)
            plans[key] = entry
        if isinstance(entry, _Planned):
            with entry.gpu.device.lock:
                # Another thread may have rearranged an argument, and a write to its old block would be lost.
                return _launch(entry, call) if call.layouts is _layouts else run(*args, **kwargs)
        if isinstance(entry, Rearrange):
            with call.blocks[entry.slot].form.gpu.device.lock:
                rearrange(call.tensors[entry.slot], entry.transposition)
                return run(*args, **kwargs)
        raise Unsupported(*entry.args)

    return run


def _launch(entry: _Planned, call: _Call) -> Any:
    blocks, plan = call.blocks, entry.plan
    plan.bind(blocks, call.offsets, call.numbers)
    skip = plan.sharing and sharing.recall(plan, call.tensors, blocks, call.offsets)
    for slot in entry.scratch:
        claim(blocks[slot], entry.gpu)
    results = []
    for output in entry.outputs:
        slot, form = output.slot, output.form
        results.append(call.tensors[slot] if form is None else adopt(blocks[slot], form, output.description))
    for slot in entry.written:
        note_write(call.tensors[slot])
    plan.enqueue(blocks, call.offsets, skip)
    if plan.sharing and not skip:
        sharing.remember(plan, call.tensors, blocks, call.offsets)
    return results[0] if entry.single else tuple(results) or None


def _view(slot: int, tensor: Tensor, block: Block) -> View:
    shape, strides, dtype = tuple(tensor.size()), tensor.stride(), tensor.dtype
    if block is NOWHERE:
        return View(slot, dtype, shape, strides)
    offset = (tensor.data_ptr() & block.form.mask) // dtype.itemsize
    if (transposition := block.form.transposition) is None:
        return View(slot, dtype, shape, strides, offset, whole=tensor.numel() * dtype.itemsize == block.nbytes)
    if transposition.itemsize != dtype.itemsize or not (stored := transposition.locate(shape, strides, offset)):
        raise Rearrange(slot, None)
    return View(slot, dtype, shape, stored[0], stored[1], apparent=strides)


def _plan(planner: Planner, call: _Call, args: Sequence[Any], kwargs: dict[str, Any], late_numbers: bool) -> _Planned:
    places = list(dict.fromkeys(tensor.device for tensor in call.tensors))
    if len(places) > 1:
        raise _mixed_devices(*places[:2])
    gpu = devices.gpu(places[0] if places else kwargs.get("device"))
    for block in call.blocks:
        if block is not NOWHERE and block.form.gpu is not gpu:
            block.form.gpu.device.check()

    views = [_view(slot, *pair) for slot, pair in enumerate(zip(call.tensors, call.blocks, strict=True))]
    remaining, positions = iter(views), iter(range(len(call.numbers)))

    def symbol(value: Any, late: bool) -> Any:
        if isinstance(value, Tensor) and is_ours(value):
            return next(remaining)
        if isinstance(value, Tensor) or type(value) in _NUMBERS:
            if late:
                return Number(next(positions), value)
            return value.item() if isinstance(value, Tensor) else value
        return [symbol(item, False) for item in value] if type(value) in (list, tuple) else value

    plan = Plan(gpu, len(views))
    returned = planner(
        plan,
        *[symbol(value, late_numbers) for value in args],
        **{name: symbol(value, late_numbers) for name, value in kwargs.items()},
    )

    def output(view: View) -> _Output:
        if view.slot < len(views):
            assert view is views[view.slot], "a planner returns an argument as it is, or a buffer of its own"
            return _Output(view.slot)
        transposition = plan.buffers[view.slot - len(views)].transposition
        assert not view.offset and bool(transposition) == bool(view.apparent)
        description = gpu.exporter.describe(view.shape, view.apparent or view.strides, view.dtype)
        return _Output(view.slot, gpu.form(transposition), description)

    single = isinstance(returned, View)
    outputs = [output(view) for view in ([returned] if single else returned or ())]
    large = [slot for slot, buffer in enumerate(plan.buffers, len(views)) if buffer.nbytes >= LARGE]
    scratch = [slot for slot in large if slot not in {out.slot for out in outputs}]
    written = {slot for step, slots, _ in plan.steps for slot in slots[len(slots) - step.writes :] if slot < len(views)}
    return _Planned(plan, gpu, outputs, single, scratch, sorted(written))


@functools.lru_cache(maxsize=_MOST_PLANS)
def _transposing(gpu: Gpu, nbytes: int, rows: int, columns: int, itemsize: int) -> Plan:
    dtype = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}[itemsize]
    shape = (nbytes // (rows * columns * itemsize), columns, rows)
    plan = Plan(gpu, 1)
    plan.elementwise(plan.empty(shape, dtype), View(0, dtype, shape, (rows * columns, 1, columns)))
    return plan


devices.on_change(_transposing.cache_clear)


def rearrange(tensor: Tensor, wanted: Transposition | None) -> None:
    """Changes how a tensor's block is stored, between plain and transposed. None of its views can tell."""
    global _layouts
    gpu = block_of(tensor).form.gpu
    with gpu.device.lock:
        old = block_of(tensor)
        if (present := old.form.transposition) == wanted:
            return
        if wanted is not None:
            plan = _transposing(gpu, old.nbytes, wanted.channels, wanted.positions, wanted.itemsize)
        else:
            plan = _transposing(gpu, old.nbytes, present.positions, present.channels, present.itemsize)
        blocks, offsets = [old], [0]
        plan.bind(blocks, offsets)
        new = blocks[1]
        new.form, new.alive = gpu.form(wanted), True
        plan.enqueue(blocks, offsets)
        BLOCKS[tensor.untyped_storage().data_ptr() >> OFFSET_BITS] = new
        old.alive, _layouts = False, object()
