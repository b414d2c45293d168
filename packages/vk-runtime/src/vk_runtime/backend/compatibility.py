"""Mends the places where PyTorch assumes that a device has a C++ allocator, generator or compiler."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import autocast, devices, module, pinning, private
from .fallback import without_kernel

_everything = torch.library.Library("_", "IMPL")
_StockGenerator = torch.Generator


def _is_ours(device: Any) -> bool:
    named = isinstance(device, int | str | torch.device)
    return named and torch.device(devices.unaliased(device)).type == devices.NAME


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


def _open_safetensors() -> None:
    """The package refuses a device whose name it does not know, but takes a bare index to mean the accelerator."""
    try:
        import safetensors.torch
    except ImportError:
        return
    stock = safetensors.safe_open

    class safe_open:  # a class like the stock one, as annotations need
        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
            return stock(filename, framework, devices.index_of(device) if _is_ours(device) else device, **kwargs)

    safetensors.safe_open = safetensors.torch.safe_open = safe_open  # type: ignore[misc]


def install() -> None:
    _everything.fallback(without_kernel, "PrivateUse1")
    _allocate_storages()
    _serve_as_accelerator()
    _compile_eagerly()
    pinning.install()
    torch.Generator = Generator  # type: ignore[misc]
    autocast.install()
    _open_safetensors()
    # transformers would look for compiled kernels for a model's device, and refuses one that it does not know.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
