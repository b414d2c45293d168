"""Tensors and their blocks. A tensor's data_ptr() names its block and an offset; it is no address on the GPU."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..driver.capture import refuse
from ..driver.errors import OutOfDeviceMemory
from ..driver.memory import ALIGNMENT, Block
from ..kernels.core.view import Unsupported, dense_strides
from . import private
from .devices import NAME, OFFSET_BITS, Form, Gpu

OFFSET_MASK = (1 << OFFSET_BITS) - 1
LARGE = 1 << 20

BLOCKS: dict[int, Block] = {}
_free_numbers: list[int] = []
_new_numbers = itertools.count(1 << 60 - OFFSET_BITS)  # above every address of the host's


class _Policy(threading.local):
    vram_only = False


_policy = _Policy()


class Oversized(Unsupported):
    """A tensor is larger than the driver can allocate at once."""

    def __init__(self) -> None:
        super().__init__("a tensor passes the driver's largest allocation")


@dataclass(frozen=True, eq=False)
class _InRam(Form):
    """The form of an oversized block. No kernel can reach it, so operators take copies of its parts."""

    memory: torch.UntypedStorage


class _Owner:
    """Hangs on a storage, and so lives as long as its last view."""

    __slots__ = ("number",)
    number: int

    def __del__(self, blocks: dict[int, Block] = BLOCKS, free: list[int] = _free_numbers) -> None:
        blocks.pop(self.number).alive = False
        free.append(self.number)


def adopt(block: Block, form: Form, description: bytes) -> torch.Tensor:
    """The tensor that owns a new block. The caller holds the device's lock."""
    if block.nbytes >= LARGE and form.__class__ is Form:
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
        if block.nbytes > min(device.adapter.max_allocation & -ALIGNMENT, OFFSET_MASK):
            largest = min(max(device.vram.heap.total, device.host.heap.total), OFFSET_MASK)
            if not _policy.vram_only and block.nbytes <= largest:
                raise Oversized
            raise OutOfDeviceMemory(
                f"A tensor of {block.nbytes} bytes passes the {device.adapter.max_allocation} that "
                f"{device.adapter.name} can allocate at once."
            )
        if _policy.vram_only and not block.span and block.nbytes + device.queue.promised() > device.vram.heap.room():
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
    block, description = Block(extent * dtype.itemsize), gpu.exporter.describe(shape, strides, dtype)
    with gpu.device.lock:
        try:
            return adopt(block, gpu.plain, description)
        except Oversized:
            gpu.device.queue.spilled += block.nbytes
            return adopt(block, _InRam(gpu, None, 0, torch.UntypedStorage(block.nbytes, device="cpu")), description)


def block_of(tensor: torch.Tensor) -> Block:
    """Raises what kept the tensor from being computed, if anything did."""
    block = BLOCKS[tensor.untyped_storage().data_ptr() >> OFFSET_BITS]
    if isinstance(block.form, Exception):
        raise type(block.form)(*block.form.args)
    return block


def is_oversized(tensor: torch.Tensor) -> bool:
    return block_of(tensor).form.__class__ is _InRam


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """An oversized tensor's own memory, as a CPU tensor."""
    refuse("a tensor passes the driver's largest allocation")
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    offset = (tensor.data_ptr() & OFFSET_MASK) // tensor.itemsize
    private.copy_lazy_flags(tensor, view.set_(block_of(tensor).form.memory, offset, tensor.shape, tensor.stride()))
    return view


def note_write(tensor: torch.Tensor) -> None:
    notes = vars(tensor.untyped_storage())
    notes["vk_writes"] = notes.get("vk_writes", 0) + 1


def write_count(tensor: torch.Tensor) -> int:
    """Grows whenever the tensor's storage is written to. Unlike PyTorch's counter, it works in inference mode."""
    return vars(tensor.untyped_storage()).get("vk_writes", 0)


def is_ours(tensor: torch.Tensor) -> bool:
    return tensor.device.type == NAME
