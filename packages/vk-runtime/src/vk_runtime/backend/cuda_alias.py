"""Lets code that was written for CUDA use this device under that name, as ROCm's PyTorch does.

Whoever asks for a tensor on "cuda" gets one here. Only chosen callers are told that CUDA is available, so that
libraries keep to their portable code. Tensors stay honest: their device is `vk` and `is_cuda` is false, which is what
code asks before it launches a CUDA kernel of its own.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor

from . import cuda_module, devices, private
from .stand_in import StandIn

_LIKES = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
_FACTORIES = (
    *(*_LIKES, *(f"{name}_like" for name in _LIKES), "empty_permuted", "empty_strided", "normal", "randperm"),
    *("arange", "eye", "linspace", "logspace", "range", "tril_indices", "triu_indices"),
    *("as_tensor", "asarray", "scalar_tensor", "tensor"),
    *(f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
)
_METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")

Chooser = Callable[[FrameType], bool]


class _Factory(StandIn):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = devices.unaliased(kwargs["device"])
        return self._stock(*args, **kwargs)


class _To(StandIn):
    def __call__(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = devices.unaliased(kwargs["device"])
        elif args and type(args[0]) is not torch.dtype:
            args = (devices.unaliased(args[0]), *args[1:])
        return self._stock(tensor, *args, **kwargs)


class _Cuda(StandIn):
    def __call__(self, tensor: Tensor, /, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
        return tensor.to(cuda_module.device_of(device), **kwargs)


class _Type(StandIn):
    def __call__(self, tensor: Tensor, /, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        name = f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else dtype
        if isinstance(name, str) and name.startswith("torch.cuda."):
            return tensor.to(devices.NAME, getattr(torch, name.removeprefix("torch.cuda.")).dtype)
        return self._stock(tensor, *([] if dtype is None else [dtype]), *args, **kwargs)


class _RecordStream(StandIn):
    def __call__(self, tensor: Tensor, /, stream: Any) -> None:
        """Memory is not reused before the work that reads it is done, whichever stream that was meant for."""


def _place_tensors() -> None:
    _Factory.replace(torch, *_FACTORIES)
    _Factory.replace(torch.fft, "fftfreq", "rfftfreq")
    _Factory.replace(Tensor, *_METHODS)
    for stand_in, name in ((_To, "to"), (_Cuda, "cuda"), (_Type, "type"), (_RecordStream, "record_stream")):
        stand_in.replace(Tensor, name)

    stock_context = private.DeviceContext.__init__
    private.DeviceContext.__init__ = lambda self, device: stock_context(self, devices.unaliased(device))  # type: ignore[method-assign]


def _load_files() -> None:
    def restore(storage: Any, location: str) -> Any:
        return storage.to(device=cuda_module.device_of(location)) if location.startswith("cuda") else None

    torch.serialization.register_package(19, lambda storage: None, restore)  # CUDA's own priority is 20


def _load_torchscript() -> None:
    if (stock := getattr(torch.jit, "load", None)) is None:  # the newest PyTorch has no TorchScript
        return

    @functools.wraps(stock)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (place := devices.unaliased(map_location)) is map_location:
            return stock(f, map_location, *args, **kwargs)
        return stock(f, "cpu", *args, **kwargs).to(place)

    torch.jit.load = load  # type: ignore[attr-defined]


def _autocast(is_chosen: Chooser) -> None:
    def asker_is_chosen() -> bool:
        """Behind PyTorch's own wrappers, such as torch.cuda.amp.autocast."""
        frame = sys._getframe(2)
        while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("torch.cuda.amp", "typing_extensions")):
            frame = frame.f_back
        return is_chosen(frame)

    stock = torch.autocast.__init__

    @functools.wraps(stock)
    def begin(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kwargs: Any) -> None:
        # Anyone may turn it off, as a library does around what must stay in fp32.
        if device_type == "cuda" and (not enabled or asker_is_chosen()):
            device_type = devices.NAME
        stock(self, device_type, dtype, enabled, *args, **kwargs)

    class Question(StandIn):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if (*args, *kwargs.values()) in ((), ("cuda",)) and asker_is_chosen():
                is_about_dtype = "dtype" in self._stock.__name__
                return (torch.get_autocast_dtype if is_about_dtype else self._stock)(devices.NAME)
            return self._stock(*args, **kwargs)

    torch.autocast.__init__ = begin  # type: ignore[method-assign]
    Question.replace(torch, "is_autocast_enabled", "get_autocast_dtype", "get_autocast_gpu_dtype")


def _answer_questions(is_chosen: Chooser) -> None:
    answers = cuda_module.for_chosen_callers()

    class Module(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if name in answers and is_chosen(sys._getframe(1)):
                return answers[name]
            return super().__getattribute__(name)

    vars(torch.cuda).update(cuda_module.for_everyone())
    torch.cuda.__class__ = Module


def alias_cuda(is_chosen: Chooser = lambda frame: "site-packages" not in frame.f_code.co_filename) -> None:
    """Makes "cuda" mean this device for the rest of the process. `is_chosen` says, from a caller's frame, whether it
    is to find CUDA available: by default, all code but installed libraries."""
    if "cuda" in devices.ALIASES:
        raise RuntimeError('"cuda" already means this device.')
    devices.ALIASES.add("cuda")
    _place_tensors()
    _load_files()
    _load_torchscript()
    _autocast(is_chosen)
    _answer_questions(is_chosen)
