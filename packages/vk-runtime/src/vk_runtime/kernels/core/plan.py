"""A plan: the buffers and steps of one operator, worked out once for a signature and then launched many times."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ...driver.device import Device
from ...driver.memory import NOWHERE, Block
from .arguments import LARGEST_INDEX, Argument, Read, Write
from .complex import assignments, parts
from .expression import Expression, Load, Result, Scalar, convert, substitute, walk
from .kernel import MOST_SLOTS, Epilogue, Kernel, KernelStep
from .storage import Arithmetic, scalar_bits, storage
from .view import Transposition, Unsupported, View, channels_last_order, dense_strides, stride_order


class Rearrange(Exception):
    """Asks that an argument's block be stored another way, after which the operator is planned again."""

    def __init__(self, slot: int, transposition: Transposition | None) -> None:
        self.slot, self.transposition = slot, transposition


@dataclass(frozen=True)
class Number:
    """An argument whose value is known only at launch: a Python number, or a CPU tensor of no dimensions."""

    position: int
    example: complex | torch.Tensor
    imaginary: bool = False
    """Stands for the number's imaginary part."""


@dataclass(eq=False)
class Target:
    """A device, with what planners know of it beyond its adapter."""

    device: Device
    disabled: dict[str, str] = field(default_factory=dict)
    """Kinds of kernel that must not run, with the reason."""
    dropped: set[tuple[str, str | None]] = field(default_factory=set)
    """The names of engines that have failed, each with the kind of kernel in which it did, or None for all."""
    speeds: dict[str, float] = field(default_factory=dict)
    """Operations a second, by the name of each engine that has been timed."""
    policy: str | None = None
    """A value of VKRT_INT8 that holds in place of the environment's."""
    facts: dict[Any, Any] = field(default_factory=dict)
    """What planners have measured or loaded."""


class Buffer(NamedTuple):
    """A slot that the plan fills itself: with a new block, or with `block` and perhaps a number's bits."""

    nbytes: int = 0
    transposition: Transposition | None = None
    block: Block | None = None
    bits: Callable[[Sequence[complex]], int] | None = None


class Shared(NamedTuple):
    """Steps that depend on one argument alone. Their results can serve any plan that has the same key."""

    argument: int
    key: Hashable
    steps: slice
    results: list[int]
    """Their slots."""


class Plan:
    """Slots number the operator's tensor arguments first, then `buffers`."""

    def __init__(self, target: Target, arguments: int = 0) -> None:
        self.target = target
        self.adapter = target.device.adapter
        self.buffers: list[Buffer] = []
        self.steps: list[tuple[KernelStep, list[int], list[tuple[int, int]]]] = []
        """Each with the plan's slot for each of its own, and the same again with a byte offset."""
        self.sharing: Shared | None = None
        self._arguments = arguments

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None, stored: Sequence[int] = ()
    ) -> View:
        """A new buffer whose dimensions appear to nest in `order`.

        They really nest in `stored` where that differs by a Transposition.
        """
        shape = tuple(shape)
        order = range(len(shape)) if order is None else order
        strides = dense_strides(shape, order)
        seen, kept = ([dim for dim in dims if shape[dim] > 1] for dims in (order, stored))
        transposition = None
        if kept and kept != seen and 0 not in shape:
            first = next(place for place, dim in enumerate(seen) if kept[place] != dim)
            last = seen.index(kept[first])
            if kept == seen[:first] + seen[last:] + seen[first:last]:
                channels, positions = (
                    math.prod(shape[dim] for dim in dims) for dims in (seen[first:last], seen[last:])
                )
                transposition = Transposition(channels, positions, dtype.itemsize)
        slot = self._add(Buffer(math.prod(shape) * dtype.itemsize, transposition))
        if transposition:
            return View(slot, dtype, shape, dense_strides(shape, stored), apparent=strides)
        return View(slot, dtype, shape, strides)

    def empty_like(
        self,
        model: View,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        order: Sequence[int] | None = None,
    ) -> View:
        """A new buffer of the same rank, stored with its channels last if the model is."""
        stored = stride_order(model.strides)
        spread = [dim for dim in stored if model.shape[dim] > 1]
        is_image = model.rank > 3 and spread == [dim for dim in channels_last_order(model.rank) if dim in spread]
        if is_image and model.shape[1] > 1 and 0 not in (model.strides[dim] for dim in spread):
            stored = channels_last_order(model.rank)
        elif not model.apparent:
            stored = ()
        return self.empty(model.shape if shape is None else shape, dtype or model.dtype, order, stored)

    def table(self, values: torch.Tensor) -> View:
        """Constants that the planner computed on the CPU."""
        contents = values.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        slot = self._add(Buffer(block=Block(len(contents), alive=True, contents=contents)))
        return View(slot, values.dtype, tuple(values.shape), dense_strides(values.shape))

    def scalar(self, value: Number | complex, arithmetic: Arithmetic = Arithmetic.FLOAT) -> Scalar:
        if not isinstance(value, Number):
            return Scalar(self._add(Buffer(block=NOWHERE)), arithmetic, scalar_bits(arithmetic, value))
        position, imaginary = value.position, value.imaginary

        def bits(numbers: Sequence[complex]) -> int:
            return scalar_bits(arithmetic, numbers[position].imag if imaginary else numbers[position])

        return Scalar(self._add(Buffer(block=NOWHERE, bits=bits)), arithmetic)

    @functools.cached_property
    def fault(self) -> View:
        """An argument for kernels that check indices. They call `report_fault(args.<name>)` on a bad one."""
        return View(self._add(Buffer(block=self.target.device.fault)), torch.int32, (), ())

    def elementwise(self, out: View, value: Expression | View) -> View:
        """Computes each element of `out` from the matching ones of other views."""
        value = Load(value) if isinstance(value, View) else value
        if out.dtype.itemsize > 8 and isinstance(value, Load) and value.view.dtype == out.dtype:
            self.elementwise(out.reinterpret(torch.int64), value.view.reinterpret(torch.int64))
        elif torch.complex128 in (out.dtype, isinstance(value, Load) and value.view.dtype):
            for target, part in assignments(out, *parts(value)):
                self.elementwise(target, part)
        elif out.count:
            order = stride_order(out.strides)
            value = _each_view(value, lambda view: view.expand(out.shape).permute(order))
            self._elementwise_in_parts(Epilogue(out.permute(order), value))
        return out

    def contiguous(self, view: View, dtype: torch.dtype | None = None) -> View:
        """The view itself if it is contiguous and of the dtype, else such a copy."""
        if view.contiguous and dtype in (None, view.dtype):
            return view.strided(view.shape, dense_strides(view.shape))
        return self.elementwise(self.empty(view.shape, dtype or view.dtype), view)

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        return self.contiguous(view).strided(shape, dense_strides(shape))

    def channels_last(self, view: View) -> View:
        """[batch, channels, ...] with adjacent channels. An argument that fills its block is rearranged for good."""
        channels, positions = view.shape[1], math.prod(view.shape[2:])
        if view.strides[1] == 1 or channels == 1:
            return view
        if view.whole and view.contiguous:
            raise Rearrange(view.slot, Transposition(channels, positions, view.dtype.itemsize))
        return self.elementwise(self.empty(view.shape, view.dtype, channels_last_order(view.rank)), view)

    def launch(self, kernel: Kernel, out: View | None = None, value: Expression | None = None) -> None:
        """Adds a kernel. Each result that it computes becomes `value` and is stored in `out`."""
        if out is None:
            self._add_step(kernel, None)
        elif out.count:
            value = _each_view(value or Result(kernel.result), lambda view: view.expand(out.shape))
            self._add_step(kernel, Epilogue(out, value))

    def shared(self, source: View, variant: Hashable, compute: Callable[[], Sequence[View]]) -> Sequence[View]:
        """New buffers that `compute` fills from `source` alone, in a way that `variant` names.

        Its steps are skipped where an earlier operator has run them on the same, unchanged tensor.
        """
        first, results = len(self.steps), compute()
        if source.slot < self._arguments and self.sharing is None:
            key = (variant, source.dtype, source.shape, source.strides, source.offset)
            self.sharing = Shared(source.slot, key, slice(first, len(self.steps)), [view.slot for view in results])
        return results

    def bind(self, blocks: list[Block], offsets: list[int], numbers: Sequence[complex] = ()) -> None:
        """Appends the plan's own slots to those of its arguments."""
        for nbytes, _, block, bits in self.buffers:
            blocks.append(Block(nbytes) if block is None else block)
            offsets.append(0 if bits is None else bits(numbers))

    def enqueue(self, blocks: list[Block], offsets: list[int], skip: slice | None = None) -> None:
        """Launches the steps on bound slots. The caller holds the device's lock."""
        steps = self.steps if skip is None else self.steps[: skip.start] + self.steps[skip.stop :]
        self.target.device.queue.push_plan(steps, blocks, offsets)

    def fetch(self, view: View) -> torch.Tensor:
        """Runs a plan that takes no arguments, and returns one of its buffers. For probing the device."""
        blocks: list[Block] = []
        offsets: list[int] = []
        self.bind(blocks, offsets)
        block, device = blocks[view.slot], self.target.device
        block.alive = True
        with device.lock:
            self.enqueue(blocks, offsets)
            contents = bytearray().join(bytes(part) for _, part in device.transfers.download(block, 0, block.nbytes))
        return torch.frombuffer(contents, dtype=view.dtype).as_strided(view.shape, view.strides, view.offset)

    def _add(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return self._arguments + len(self.buffers) - 1

    def _elementwise_in_parts(self, epilogue: Epilogue) -> None:
        out = epilogue.out
        widest = max((out, *epilogue.loads), key=lambda view: view.extent)
        if max(out.count, widest.extent) <= LARGEST_INDEX:
            return self._add_step(None, epilogue)
        dim = max(range(out.rank), key=lambda dim: (out.shape[dim] - 1) * max(widest.strides[dim], out.strides[dim]))
        half = out.shape[dim] // 2 & -8 or out.shape[dim] // 2
        for start, length in ((0, half), (half, out.shape[dim] - half)):
            part = functools.partial(View.narrow, dim=dim, start=start, length=length)
            self._elementwise_in_parts(Epilogue(part(out), _each_view(epilogue.value, part)))
        return None

    def _add_step(self, kernel: Kernel | None, epilogue: Epilogue | None) -> None:
        slots: list[int] = []
        offsets: list[int] = []

        def own(view: View) -> View:
            if view.extent > LARGEST_INDEX:
                raise Unsupported("a tensor passes 2^31 elements")
            slots.append(view.slot)
            offsets.append(view.offset * view.dtype.itemsize)
            return replace(view, slot=len(slots) - 1)

        def leaf(node: Load | Scalar | Result) -> Expression:
            if isinstance(node, Scalar):
                slots.append(node.slot)
                offsets.append(node.bits)
                return Scalar(len(slots) - 1, node.arithmetic)
            return Load(own(node.view)) if isinstance(node, Load) else node

        # What a step writes comes last among its slots.
        arguments: dict[str, Argument] = dict(kernel.arguments) if kernel else {}
        for name, value in arguments.items():
            if isinstance(value, View | Read):
                arguments[name] = own(value) if isinstance(value, View) else Read(own(value.view))
        if epilogue:
            if not (isinstance(epilogue.value, Load) and epilogue.value.view.dtype == epilogue.out.dtype):
                _check_arithmetic(convert(epilogue.value, storage(epilogue.out.dtype).arithmetic))
            epilogue = Epilogue(epilogue.out, substitute(epilogue.value, leaf))
        reads = len(slots)
        for name, value in arguments.items():
            if isinstance(value, Write):
                arguments[name] = Write(own(value.view))
            if isinstance(value, Read | Write):
                storage(value.view.dtype)
                if value.view.count > LARGEST_INDEX:
                    raise Unsupported("a tensor passes 2^31 elements")
        if epilogue:
            epilogue = Epilogue(own(epilogue.out), epilogue.value)
        if len(slots) > MOST_SLOTS:
            raise Unsupported("too many operands")

        kernel = kernel and replace(kernel, arguments=arguments)
        step = KernelStep(self.adapter, kernel, epilogue, len(slots), len(slots) - reads)
        if step.kind in self.target.disabled:
            raise Unsupported(self.target.disabled[step.kind])
        self.steps.append((step, slots, list(zip(slots, offsets, strict=True))))


def _each_view(value: Expression, change: Callable[[View], View]) -> Expression:
    return substitute(value, lambda node: Load(change(node.view)) if isinstance(node, Load) else node)


def _check_arithmetic(value: Expression) -> None:
    for node in walk(value):
        if isinstance(node, Load):
            storage(node.view.dtype)
