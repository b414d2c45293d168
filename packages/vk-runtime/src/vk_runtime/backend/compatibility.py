"""Mends the places where PyTorch assumes that a device has a C++ allocator, generator or compiler."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import devices, module, pinning, private
from .fallback import without_kernel
from .registry import aten, library

_everything = torch.library.Library("_", "IMPL")
_StockGenerator = torch.Generator


def _is_ours(device: Any) -> bool:
    return isinstance(device, int | str | torch.device) and torch.device(device).type == devices.NAME


def _allocate_storages() -> None:
    """PyTorch would call an allocator that is not there, and crash."""
    storage = torch.UntypedStorage
    stock_constructor, stock_new, stock_resize = storage.__new__, storage.new, storage.resize_
    stock_byteswap = storage.byteswap

    def construct(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        if not _is_ours(device := kwargs.get("device")):
            return stock_constructor(cls, *args, **kwargs)
        make: Callable[..., Tensor] = torch.tensor if args and not isinstance(args[0], int) else torch.empty
        return make(*args or (0,), dtype=torch.uint8, device=device).untyped_storage()

    def new(self: torch.UntypedStorage) -> Any:
        return storage(device=self.device) if _is_ours(self.device) else stock_new(self)

    def resize(self: torch.UntypedStorage, size: int) -> Any:
        if _is_ours(self.device):
            raise RuntimeError(f"A storage on {self.device} cannot be resized. Resize the tensor, or make a new one.")
        return stock_resize(self, size)

    def byteswap(self: torch.UntypedStorage, dtype: torch.dtype) -> None:
        stock_byteswap(reachable := self.cpu() if _is_ours(self.device) else self, dtype)
        if reachable is not self:
            self.copy_(reachable)

    mended = {"__new__": staticmethod(construct), "new": new, "resize_": resize, "byteswap": byteswap}
    for name, function in mended.items():
        setattr(storage, name, function)


class _StandsForGenerator(type(_StockGenerator)):  # type: ignore[misc]
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        if cls is not Generator:
            return super().__call__(device)
        return _StockGenerator("cpu" if _is_ours(device) else device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _StockGenerator) if cls is Generator else super().__instancecheck__(instance)


class Generator(_StockGenerator, metaclass=_StandsForGenerator):
    """torch.Generator, which hands out a CPU generator when it is asked for one on this device."""


def _serve_as_accelerator() -> None:
    """Registering the device makes it the one that torch.accelerator means."""
    peaks = "max_memory_allocated", "reset_peak_memory_stats"
    for name in ("synchronize", "empty_cache", "memory_allocated", "memory_reserved", *peaks):
        setattr(torch.accelerator, name, getattr(module, name))
    torch.accelerator.get_memory_info = module.mem_get_info


def _compile_eagerly() -> None:
    """Inductor has no code generator for this device. A graph that uses it runs as it is, and the queue fuses it."""
    stock = private.Inductor.__call__

    def compile_graph(self: Any, graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        values = private.leaves([node.meta.get("example_value") for node in graph.graph.nodes])
        if any(isinstance(value, Tensor) and _is_ours(value.device) for value in values):
            return graph.forward
        return stock(self, graph, *args, **kwargs)

    private.Inductor.__call__ = compile_graph  # type: ignore[method-assign, assignment]


def _autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(devices.NAME)

    def cast(value: Any) -> Any:
        eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if eligible and _is_ours(value.device) else value

    with torch.autocast(devices.NAME, enabled=False):
        return operator(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


def install() -> None:
    _everything.fallback(without_kernel, "PrivateUse1")
    _allocate_storages()
    _serve_as_accelerator()
    _compile_eagerly()
    pinning.install()
    torch.Generator = Generator  # type: ignore[misc]
    _everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for packet in (
        *(aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.scaled_dot_product_attention),
        *(aten.conv1d, aten.conv2d, aten.conv3d, aten.conv_transpose1d, aten.convolution),
    ):
        library.impl(packet.default, functools.partial(_autocast, packet.default), "AutocastPrivateUse1")
