"""Records the launches of a function, so that they can be repeated on other inputs without running its Python.

The caller answers for the function having no other effect, and depending on nothing but tensors' contents.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from ..driver.memory import Block
from ..driver.tape import Tape
from . import private, transfer
from .devices import Form, Gpu
from .tensors import BLOCKS, adopt, block_of, is_ours

Result = TypeVar("Result")


def signature(inputs: Sequence[Tensor]) -> list[Any]:
    """What a recording depends on: how each input lies in its block, and which of them share one."""
    blocks = [block_of(tensor) for tensor in inputs]
    return [
        (
            (tensor.size(), tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj(), tensor.is_neg()),
            (block.form, block.nbytes, blocks.index(block)),
        )
        for tensor, block in zip(inputs, blocks, strict=True)
    ]


class _Unrepeatable(Exception):
    pass


class Recording(Generic[Result]):
    """It keeps no VRAM. Other tensors than the inputs, such as weights, are read as they are at each replay."""

    def __init__(self, gpu: Gpu, tape: Tape, inputs: list[int], rearranged: list[int], result: Result) -> None:
        self._gpu, self._inputs = gpu, inputs
        self._sizes, self._constants = tape.sizes, tape.constants
        outputs, self._rebuild = private.flatten(result)
        self._outputs = {_whole_block(output).serial: _describe(output) for output in outputs}
        numbers = {block.serial: number for number, block in list(BLOCKS.items())}
        kept = {serial for serial in numbers if serial > tape.start}.difference(rearranged)
        if kept != self._outputs.keys() or len(kept) != len(outputs) or not kept <= self._sizes.keys():
            raise _Unrepeatable

        later = set(self._outputs)
        self._launches = []
        for step, serials, offsets, uploads in reversed(tape.launches):
            if not self._sizes.keys() >= set(serials[len(serials) - step.writes :]):
                raise _Unrepeatable
            self._launches.append((step, serials, offsets, uploads, set(serials) - later))
            later.update(serials)
        self._launches.reverse()
        others = later.difference(self._sizes, self._constants, inputs)
        if not others <= numbers.keys():
            raise _Unrepeatable
        self._others = {serial: numbers[serial] for serial in others}

    def replay(self, inputs: Sequence[Tensor], poll: Callable[[], object]) -> Result | None:
        """The inputs have the signature of those that were recorded. None if one of the other tensors is gone.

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
        raise _Unrepeatable
    block = block_of(output)
    if output.storage_offset() or output.nbytes != block.nbytes:
        raise _Unrepeatable
    return block


def _describe(output: Tensor) -> tuple[Form, bytes]:
    form = block_of(output).form
    return form, form.gpu.exporter.describe(output.size(), output.stride(), output.dtype)


def record(
    function: Callable[[], Result], inputs: Sequence[Tensor], weights: Iterable[Tensor] = ()
) -> tuple[Result, Recording[Result] | None]:
    """Calls the function, which returns new tensors, alone or in lists and dictionaries.

    There is no recording if an older tensor was written, a new one was kept, or data crossed the bus. Only uploads of
    `weights`, which are CPU tensors that the function does not write, are repeated.
    """
    before = [block_of(tensor).serial for tensor in inputs]
    gpu = block_of(inputs[0]).form.gpu
    lock, queue = gpu.device.lock, gpu.device.queue
    with lock:
        queue.flush()
        queue.tape = tape = Tape({weight.untyped_storage().data_ptr() for weight in weights})
    try:
        result = function()
        with lock:
            queue.flush()
            if queue.tape is tape:
                return result, Recording(gpu, tape, before, [block_of(tensor).serial for tensor in inputs], result)
    except _Unrepeatable:
        pass
    finally:
        queue.tape = None
    return result, None
