"""Graph capture and replay, as with CUDA graphs: a function's launches run again on other inputs, without its Python.

What the function does to the device is checked here. The caller must know that its Python would act the same again.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..driver.capture import Capture, Upload, active
from ..driver.memory import Block
from . import private, transfer
from .devices import Form, Gpu
from .tensors import BLOCKS, adopt, block_of, is_ours, write_count

_LARGEST_CONSTANT, _ALL_CONSTANTS = 2 << 20, 32 << 20  # bytes of uploads that a capture copies
_PLAIN_DATA = (type(None), bool, int, float, str)


class _NotReplayable(Exception):
    pass


class _Source(NamedTuple):
    """The bytes of an upload. Only when the function has returned is it known whether they were a temporary's."""

    storage: "weakref.ref[torch.UntypedStorage]"
    start: int
    nbytes: int
    copy: Tensor | None

    def resolve(self) -> Tensor:
        """A weight outlives the call, and is read anew at each replay. What the host computed is a constant."""
        if (storage := self.storage()) is not None:
            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, self.start, (self.nbytes,), (1,))
        if self.copy is None:
            raise _NotReplayable("it computes large tensors on the CPU")
        return self.copy


class _Output(NamedTuple):
    serial: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]
    """The arguments of as_strided."""


class Graph[Result]:
    """Captured launches. A graph holds no VRAM, and reads the current contents of weights at each replay."""

    def __init__(
        self, gpu: Gpu, capture: Capture, inputs: list[int], rearranged: list[int], result: Result, host_seconds: float
    ) -> None:
        """`inputs` and `rearranged` are the serial numbers of the inputs' blocks before and after the call."""
        self.host_seconds = host_seconds
        """How long the captured call kept the host busy, less its waits for the GPU."""
        self._gpu, self._inputs = gpu, inputs
        self._sizes, self._constants = capture.sizes, capture.constants
        self._forms: dict[int, Form] = {}
        self._leaves, self._rebuild = self._describe(result)
        numbers = {block.serial: number for number, block in BLOCKS.copy().items()}  # it may shrink meanwhile
        if (numbers.keys() & self._sizes.keys()).difference(rearranged) != self._forms.keys():
            raise _NotReplayable("it keeps a tensor, or returns one that it did not compute")

        later, unwritten = set(self._forms), set[int]()
        self._launches = []
        for step, serials, offsets, uploads in reversed(capture.launches):
            written = serials[len(serials) - step.writes :]
            if not self._sizes.keys() >= set(written):
                raise _NotReplayable("it writes to a tensor that it did not create")
            uploads = [Upload(serial, offset, source.resolve()) for serial, offset, source in uploads]
            self._launches.append((step, serials, offsets, uploads, set(serials) - later))
            later.update(serials)
            unwritten.update(serials)
            unwritten.difference_update(written, [upload.serial for upload in uploads])
        self._launches.reverse()
        weights = later.difference(self._sizes, self._constants, inputs)
        computed = {serial for _, serials, *_ in self._launches for serial in serials}
        if not (weights <= numbers.keys() and unwritten.isdisjoint(self._sizes) and computed >= self._forms.keys()):
            raise _NotReplayable("it uses a tensor that a replay would not have")
        self._weights = {serial: numbers[serial] for serial in weights}

    @staticmethod
    def signature(inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        """What a graph is specialised to: each input's layout in its block, and which inputs share a block."""
        blocks = [block_of(tensor) for tensor in inputs]
        return tuple(
            (
                (
                    tensor.size(),
                    tensor.stride(),
                    tensor.storage_offset(),
                    tensor.dtype,
                    tensor.is_conj(),
                    tensor.is_neg(),
                ),
                (block.form, block.nbytes, blocks.index(block)),
            )
            for tensor, block in zip(inputs, blocks, strict=True)
        )

    @property
    def uploaded(self) -> list[Tensor]:
        """The host's bytes that each replay uploads."""
        return [upload.source for *_, uploads, _ in self._launches for upload in uploads]

    def replay(self, inputs: Sequence[Tensor], poll: Callable[[], object]) -> Result | None:
        """The inputs have the signature of the captured ones. Returns None if a weight has been freed or rearranged.

        `poll` is called between launches, and may raise.
        """
        blocks = {serial: Block(nbytes) for serial, nbytes in self._sizes.items()} | self._constants
        blocks.update(zip(self._inputs, map(block_of, inputs), strict=True))
        for serial, number in self._weights.items():
            if (block := BLOCKS.get(number)) is None or block.serial != serial or block.form.__class__ is not Form:
                return None
            blocks[serial] = block
        device = self._gpu.device
        lock, queue = device.lock, device.queue
        for step, serials, offsets, uploads, spent in self._launches:
            poll()
            for serial, offset, contents in uploads:
                transfer.send(device, blocks[serial], offset, contents)
            with lock:
                queue.push(step, [blocks[serial] for serial in serials], offsets, False)
            for serial in spent:
                del blocks[serial]
        with lock:
            queue.flush()
            queue.replayed += len(self._launches)
            storages = {serial: self._adopt(blocks[serial], form) for serial, form in self._forms.items()}
        tensors = {
            id(leaf): storages[leaf.serial].view(leaf.dtype).as_strided(*leaf.geometry)
            for leaf in self._leaves
            if isinstance(leaf, _Output)
        }
        return self._rebuild([tensors.get(id(leaf), leaf) for leaf in self._leaves])

    def _adopt(self, block: Block, form: Form) -> Tensor:
        return adopt(block, form, self._gpu.exporter.describe((block.nbytes,), (1,), torch.uint8))

    def _describe(self, result: Result) -> tuple[list[Any], Callable[[list[Any]], Result]]:
        """A tensor that is returned twice has one description, so that a replay returns one object twice too."""
        leaves, rebuild = private.flatten(result)
        outputs = {}
        for leaf in leaves:
            if type(leaf) is Tensor and is_ours(leaf) and not (leaf.is_conj() or leaf.is_neg()):
                block = block_of(leaf)
                self._forms[block.serial] = block.form
                geometry = leaf.size(), leaf.stride(), leaf.storage_offset()
                outputs[id(leaf)] = _Output(block.serial, leaf.dtype, geometry)
            elif type(leaf) not in _PLAIN_DATA:
                raise _NotReplayable(f"it returns a {type(leaf).__name__} that is not a plain tensor on the GPU")
        return [outputs.get(id(leaf), leaf) for leaf in leaves], rebuild


def capture[Result](function: Callable[[], Result], inputs: Sequence[Tensor]) -> tuple[Result, Graph[Result] | str]:
    """Calls the function, and returns its result with its graph, or with the reason why there is none.

    The function returns new tensors, alone or in lists and dictionaries. It must not change CPU tensors that outlive
    it. Launches of other threads are left out.
    """
    before, writes = [block_of(tensor).serial for tensor in inputs], list(map(write_count, inputs))
    gpu, room = block_of(inputs[0]).form.gpu, _ALL_CONSTANTS
    lock, queue, commands = gpu.device.lock, gpu.device.queue, gpu.device.commands

    def describe_source(contents: Tensor) -> _Source:
        nonlocal room
        copy = contents.clone() if contents.nbytes <= min(_LARGEST_CONSTANT, room) else None
        room -= 0 if copy is None else copy.nbytes
        return _Source(weakref.ref(contents.untyped_storage()), int(contents.storage_offset()), contents.nbytes, copy)

    if active.capture:
        return function(), "it is part of another capture"
    with lock:
        queue.flush()
    start, random_state = time.perf_counter() - commands.waited, torch.get_rng_state()
    start_on_cpu = time.thread_time()
    active.capture = captured = Capture(queue, describe_source)
    try:
        result = function()
    finally:
        active.capture = None
    with lock:
        queue.flush()
    # A driver may spin while it waits, and a software one takes the processor from this thread.
    host_seconds = min(time.perf_counter() - commands.waited - start, time.thread_time() - start_on_cpu)
    if captured.obstacle:
        return result, captured.obstacle
    if not torch.get_rng_state().equal(random_state):
        return result, "it draws random numbers"
    if list(map(write_count, inputs)) != writes:
        return result, "it writes to its input"
    try:
        rearranged = [block_of(tensor).serial for tensor in inputs]
        return result, Graph(gpu, captured, before, rearranged, result, host_seconds)
    except _NotReplayable as obstacle:
        return result, str(obstacle)
