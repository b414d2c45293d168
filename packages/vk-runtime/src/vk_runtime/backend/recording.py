"""Graph capture and replay, as with CUDA graphs: a function's launches run again on other inputs, without its Python.

The caller guarantees that the function has no side effect on the host, and depends only on tensors' contents.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from ..driver.capture import Capture
from ..driver.memory import Block
from . import private, transfer
from .devices import Form, Gpu
from .tensors import BLOCKS, adopt, block_of, is_ours

Result = TypeVar("Result")


def signature(inputs: Sequence[Tensor]) -> list[Any]:
    """What a graph is specialised to: each input's layout in its block, and which inputs share a block."""
    blocks = [block_of(tensor) for tensor in inputs]
    return [
        (
            (tensor.size(), tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj(), tensor.is_neg()),
            (block.form, block.nbytes, blocks.index(block)),
        )
        for tensor, block in zip(inputs, blocks, strict=True)
    ]


class _NotReplayable(Exception):
    pass


class Graph(Generic[Result]):
    """Captured launches. A graph holds no VRAM, and reads the current contents of weights at each replay."""

    def __init__(self, gpu: Gpu, capture: Capture, inputs: list[int], rearranged: list[int], result: Result) -> None:
        self._gpu, self._inputs = gpu, inputs
        self._sizes, self._constants = capture.sizes, capture.constants
        outputs, self._rebuild = private.flatten(result)
        self._outputs = {_whole_block(output).serial: _describe(output) for output in outputs}
        numbers = {block.serial: number for number, block in list(BLOCKS.items())}
        kept = {serial for serial in numbers if serial > capture.start}.difference(rearranged)
        if kept != self._outputs.keys() or len(kept) != len(outputs) or not kept <= self._sizes.keys():
            raise _NotReplayable

        later = set(self._outputs)
        self._launches = []
        for step, serials, offsets, uploads in reversed(capture.launches):
            if not self._sizes.keys() >= set(serials[len(serials) - step.writes :]):
                raise _NotReplayable
            self._launches.append((step, serials, offsets, uploads, set(serials) - later))
            later.update(serials)
        self._launches.reverse()
        others = later.difference(self._sizes, self._constants, inputs)
        if not others <= numbers.keys():
            raise _NotReplayable
        self._others = {serial: numbers[serial] for serial in others}

    def replay(self, inputs: Sequence[Tensor], poll: Callable[[], object]) -> Result | None:
        """The inputs have the signature of the captured ones. Returns None if a weight has been freed.

        `poll` is called between launches, and may raise.
        """
        blocks = {serial: Block(nbytes) for serial, nbytes in self._sizes.items()} | self._constants
        blocks.update(zip(self._inputs, map(block_of, inputs), strict=True))
        for serial, number in self._others.items():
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
            return self._rebuild([adopt(blocks[serial], *how) for serial, how in self._outputs.items()])


def _whole_block(output: object) -> Block:
    if not (isinstance(output, Tensor) and is_ours(output)) or output.is_conj() or output.is_neg():
        raise _NotReplayable
    block = block_of(output)
    if output.storage_offset() or output.nbytes != block.nbytes:
        raise _NotReplayable
    return block


def _describe(output: Tensor) -> tuple[Form, bytes]:
    form = block_of(output).form
    return form, form.gpu.exporter.describe(output.size(), output.stride(), output.dtype)


def record(
    function: Callable[[], Result], inputs: Sequence[Tensor], weights: Iterable[Tensor] = ()
) -> tuple[Result, Graph[Result] | None]:
    """Calls the function and captures its graph. It returns new tensors, alone or in lists and dictionaries.

    The graph is None if an older tensor was written, a new one was kept, or data crossed the bus. Only uploads of
    `weights`, which are CPU tensors that the function does not write, are replayed.
    """
    before = [block_of(tensor).serial for tensor in inputs]
    gpu = block_of(inputs[0]).form.gpu
    lock, queue = gpu.device.lock, gpu.device.queue
    with lock:
        queue.flush()
        queue.capture = capture = Capture({weight.untyped_storage().data_ptr() for weight in weights})
    try:
        result = function()
        with lock:
            queue.flush()
            if queue.capture is capture:
                return result, Graph(gpu, capture, before, [block_of(tensor).serial for tensor in inputs], result)
    except _NotReplayable:
        pass
    finally:
        queue.capture = None
    return result, None
