"""Copies between the host and the device, and within the device."""

import torch
from torch import Tensor

from ..driver.capture import active
from ..driver.device import Device
from ..driver.memory import Block
from ..kernels.core.plan import Plan
from ..kernels.core.storage import STORAGE
from ..kernels.core.view import Unsupported, View, stride_order
from . import devices, private, statistics, tensors
from .planning import planned
from .tensors import OFFSET_MASK, block_of, host_view, is_ours, is_oversized


@planned
def _assign(plan: Plan, target: View, source: View) -> View:
    return plan.elementwise(target, source)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.permute(stride_order(tensor.stride())).is_contiguous()


def _is_transferable(tensor: Tensor) -> bool:
    """Whether its elements are one run of bytes."""
    return block_of(tensor).form.transposition is None and is_dense(tensor)


def _as_bytes(tensor: Tensor, like: Tensor) -> Tensor:
    """A foreign tensor's bytes, in the order in which ours lie. A view, if its own order is the same."""
    if not like.is_contiguous():
        tensor = tensor.permute(stride_order(like.stride()))
    tensor = tensor.detach().contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _upload(target: Tensor, source: Tensor) -> None:
    """The two have one shape and dtype."""
    gpu = block_of(target).form.gpu
    with gpu.device.lock:  # or another thread could rearrange the block
        if _is_transferable(target):
            tensors.note_write(target)
            send(gpu.device, block_of(target), target.data_ptr() & OFFSET_MASK, _as_bytes(source, target))
        else:
            _upload(staged := tensors.empty(gpu, target.size(), target.dtype), source)
            _assign(target, staged)


def send(device: Device, block: Block, offset: int, contents: Tensor) -> None:
    """Uploads a run of bytes."""
    with device.lock:
        device.commands.check_alive()
        if active.capture:
            active.capture.add_upload(block, offset, contents)
        for start, window in device.transfers.upload(block, offset, contents.nbytes):
            torch.frombuffer(window, dtype=torch.uint8).copy_(contents[start : start + len(window)])


def download(source: Tensor) -> Tensor:
    """A new CPU tensor, with the same strides if they have no gaps."""
    strides = source.stride() if is_dense(source) else torch.empty_like(source, device="meta").stride()
    result = torch.empty_strided(source.size(), strides, dtype=source.dtype, device="cpu")
    private.copy_lazy_flags(source, result)
    if source.numel():
        if is_oversized(source):
            return result.copy_(host_view(source))
        gpu = block_of(source).form.gpu
        with gpu.device.lock:  # or another thread could rearrange the block
            _download(gpu, private.without_lazy_flags(result), private.without_lazy_flags(source))
    return result


def _download(gpu: devices.Gpu, target: Tensor, source: Tensor) -> None:
    gpu.device.commands.check_alive()
    if not _is_transferable(source):
        storage = source.untyped_storage()
        if source.nbytes > storage.nbytes():  # elements repeat, and need cross only once
            stored = download(source.as_strided((storage.nbytes() // source.itemsize,), (1,), 0))
            target.copy_(stored.as_strided(source.size(), source.stride(), source.storage_offset()))
            return
        source = _assign(tensors.empty(gpu, source.size(), source.dtype, target.stride()), source)
    contents, offset = _as_bytes(target, source), source.data_ptr() & OFFSET_MASK
    for start, window in gpu.device.transfers.download(block_of(source), offset, source.nbytes):
        contents[start : start + len(window)] = torch.frombuffer(window, dtype=torch.uint8)
    gpu.device.check()


def upload(source: Tensor, device: torch.device) -> Tensor:
    """A new tensor on the device, with the same strides if they have no gaps."""
    strides = torch.empty_like(source, device="meta").stride()
    return copy(tensors.empty(devices.gpu(device), source.size(), source.dtype, strides), source)


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Tensor.copy_. It reads a CPU source before it returns, and fills a CPU target, whatever `non_blocking` says."""
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=target.dtype, device="cpu")
    if not is_ours(target):
        return target.copy_(download(source))
    if target.size() != source.size():
        source = source.expand(target.size())
    if not target.numel():
        return target
    if any(size > 1 and not stride for size, stride in zip(target.size(), target.stride(), strict=True)):
        raise RuntimeError("unsupported operation: more than one element of the written-to tensor refers to one place.")
    if is_oversized(target):
        tensors.note_write(target)
        host_view(target).copy_(download(source) if is_ours(source) else source)
        return target
    if is_ours(source) and is_oversized(source):
        source = host_view(source)
    if target.is_conj() or target.is_neg():
        source = source.conj() if target.is_conj() else source
        copy(private.without_lazy_flags(target), -source if target.is_neg() else source)
        return target
    if source.device == target.device:
        if source.is_conj() or source.is_neg():
            stored = private.without_lazy_flags(source)
            stored = stored.conj_physical() if source.is_conj() else stored
            source = -stored if source.is_neg() else stored
        shared = source.untyped_storage() is target.untyped_storage()
        try:
            # Threads run in no order, so a source that may overlap its target is set aside first.
            return _assign(target, _assign(torch.empty_like(source), source) if shared else source)
        except Unsupported as reason:
            statistics.fell_back("aten::copy_", str(reason))
    source = (download(source) if is_ours(source) else source).resolve_conj().resolve_neg()
    # The narrower of the two dtypes crosses the bus.
    widens = source.itemsize < target.itemsize and source.dtype in STORAGE and target.dtype in STORAGE
    if widens and "elementwise" not in block_of(target).form.gpu.disabled:
        return _assign(target, upload(source, target.device))
    _upload(target, source.to(target.dtype))
    return target
