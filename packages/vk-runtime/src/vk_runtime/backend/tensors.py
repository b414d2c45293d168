"""Tensors and their blocks. A tensor's data_ptr() names its block and an offset; it is no address on the GPU."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ..driver.errors import OutOfDeviceMemory
from ..driver.memory import Block
from ..kernels.core.view import dense_strides
from .devices import NAME, OFFSET_BITS, Form, Gpu

OFFSET_MASK = (1 << OFFSET_BITS) - 1
LARGE = 1 << 20

BLOCKS: dict[int, Block] = {}
_free_numbers: list[int] = []
_new_numbers = itertools.count(1 << 60 - OFFSET_BITS)  # above every address of the host's


class _Policy(threading.local):
    vram_only = False


_policy = _Policy()


class _Owner:
    """Hangs on a storage, and so lives as long as its last view."""

    __slots__ = ("number",)
    number: int

    def __del__(self, blocks: dict[int, Block] = BLOCKS, free: list[int] = _free_numbers) -> None:
        blocks.pop(self.number).alive = False
        free.append(self.number)


def adopt(block: Block, form: Form, description: bytes) -> torch.Tensor:
    """The tensor that owns a new block. The caller holds the device's lock."""
    if block.nbytes >= LARGE:
        claim(block, form.gpu)
    block.form, block.alive = form, True
    owner = _Owner()
    try:
        owner.number = number = _free_numbers.pop()
    except IndexError:
        owner.number = number = next(_new_numbers)
    BLOCKS[number] = block
    tensor = form.gpu.exporter.tensor(description, number << OFFSET_BITS)
    tensor.untyped_storage().vk_owner = owner  # type: ignore[attr-defined]
    return tensor


def claim(block: Block, gpu: Gpu) -> None:
    """Fails now, in the caller's own line, where a block could never receive the memory that the caller accepts."""
    device = gpu.device
    try:
        if block.nbytes > min(device.adapter.max_allocation, OFFSET_MASK):
            raise OutOfDeviceMemory(
                f"A tensor of {block.nbytes} bytes passes the {device.adapter.max_allocation} that "
                f"{device.adapter.name} can allocate at once."
            )
        if _policy.vram_only and block.nbytes + device.queue.promised() > device.vram.heap.room():
            device.queue.flush()
            block.span = device.vram.allocate(block.nbytes)
    except OutOfDeviceMemory as error:
        raise torch.OutOfMemoryError(*error.args) from None


@contextmanager
def vram_only() -> Iterator[None]:
    """Raises torch.OutOfMemoryError for a tensor that would otherwise spill to host memory. For callers that retry."""
    before, _policy.vram_only = _policy.vram_only, True
    try:
        yield
    finally:
        _policy.vram_only = before


def empty(gpu: Gpu, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> torch.Tensor:
    if min(shape, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension: {list(shape)}")
    strides = dense_strides(shape) if strides is None else strides
    if min(strides, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative stride: {list(strides)}")
    extent = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    with gpu.device.lock:
        return adopt(Block(extent * dtype.itemsize), gpu.plain, gpu.exporter.describe(shape, strides, dtype))


def block_of(tensor: torch.Tensor) -> Block:
    """Raises what kept the tensor from being computed, if anything did."""
    block = BLOCKS[tensor.untyped_storage().data_ptr() >> OFFSET_BITS]
    if isinstance(block.form, Exception):
        raise type(block.form)(*block.form.args)
    return block


def is_ours(tensor: torch.Tensor) -> bool:
    return tensor.device.type == NAME
