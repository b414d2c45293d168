"""Making, viewing, resizing and moving tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.core.plan import Plan
from ...kernels.core.view import Unsupported, View, channels_last_order, dense_strides
from .. import devices, private, tensors, transfer
from ..planning import planned
from ..registry import aten, implements, library, register

for _operator in (
    aten.view.default,
    aten.as_strided.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.is_set_to.default,
):
    library.impl(_operator, private.cpu_kernel(_operator), "PrivateUse1")

register(aten.copy_.default, transfer.copy)


def _order(rank: int, memory_format: torch.memory_format | None) -> Sequence[int]:
    if memory_format not in (torch.channels_last, torch.channels_last_3d):
        return range(rank)
    if rank != (needed := 4 if memory_format is torch.channels_last else 5):
        raise RuntimeError(f"required rank {needed} tensor to use {memory_format}")
    return channels_last_order(rank)


@implements(aten.empty_strided.default)
def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: torch.dtype | None = None, device: Any = None, **_: Any
) -> Tensor:
    return tensors.empty(devices.gpu(device), size, dtype or torch.get_default_dtype(), stride)


@implements(aten.empty.memory_format)
def empty(size: Sequence[int], *, memory_format: torch.memory_format | None = None, **options: Any) -> Tensor:
    return empty_strided(size, dense_strides(size, _order(len(size), memory_format)), **options)


@planned
def _duplicate(plan: Plan, source: View, dtype: torch.dtype, memory_format: torch.memory_format | None) -> View:
    if memory_format in (None, torch.preserve_format):
        seen = torch.empty_strided(source.shape, source.apparent or source.strides, device="meta")
        order = View(0, dtype, source.shape, torch.empty_like(seen).stride()).order
    else:
        order = tuple(_order(source.rank, memory_format))
    return plan.elementwise(plan.empty_like(source, dtype=dtype, order=order), source)


@implements(aten._to_copy.default, aten.clone.default)
def to_copy(
    source: Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    layout: torch.layout | None = None,
    **_: Any,
) -> Tensor:
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"The {devices.NAME} device has no {layout} tensors.")
    dtype, here = dtype or source.dtype, source.device
    if device is not None and device.type == devices.NAME and device.index is None:
        device = here if here.type == devices.NAME else torch.device(devices.NAME, 0)
    memory_format = memory_format or torch.preserve_format
    if device is None or device == here:
        if not (source.is_conj() or source.is_neg()):
            try:
                return _duplicate(source, dtype, memory_format)
            except Unsupported:
                pass  # copy() counts it
    elif device.type == "cpu":
        return transfer.download(source).resolve_conj().resolve_neg().to(dtype, memory_format=memory_format)
    target = torch.empty_like(
        private.without_lazy_flags(source), dtype=dtype, device=device, memory_format=memory_format
    )
    return target.copy_(source)


@implements(aten._local_scalar_dense.default)
def item(tensor: Tensor) -> Any:
    return transfer.download(tensor).item()


@implements(aten.set_.default)
def clear(tensor: Tensor) -> Tensor:
    return tensor.set_(tensor.new_empty(0).untyped_storage())


@implements(aten.resize_.default)
def resize(tensor: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    """A storage cannot grow, so a tensor that outgrows its own moves to a new one."""
    if list(size) == list(tensor.shape) and memory_format is None:
        return tensor
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
    count = torch.Size(size).numel()
    if count and (needed := (offset + count) * tensor.itemsize) > storage.nbytes():
        grown = tensor.new_empty(needed, dtype=torch.uint8)
        grown[: storage.nbytes()] = grown.new_empty(0).set_(storage)
        storage = grown.untyped_storage()
    strides = dense_strides(size, _order(len(size), memory_format))
    return private.cpu_kernel(aten.set_.source_Storage_storage_offset)(tensor, storage, offset, size, strides)


@implements(aten.record_stream.default)
def record_stream(tensor: Tensor, stream: Any) -> None:
    """There is one queue, which orders everything."""


def _may_swap_data(tensor: Tensor, source: Tensor) -> bool:
    """Lets `parameter.data = ...`, and so Module.to, move a parameter here and back without replacing it."""
    return all(
        side.layout == torch.strided and side.device.type in ("cpu", devices.NAME) and not side.is_quantized
        for side in (tensor, source)
    )


for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    library.impl(aten._has_compatible_shallow_copy_type.default, _may_swap_data, _key)
