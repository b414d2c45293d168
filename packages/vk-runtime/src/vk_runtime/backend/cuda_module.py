"""What stands in for torch.cuda's functions and classes once this device answers to that name."""

import contextlib
import time
from types import SimpleNamespace
from typing import Any, Self

import torch

from . import devices, module, private

CAPABILITY = (8, 0)
"""Code asks this to learn that bf16 is there, and that fp8 arithmetic is not."""
_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


def device_of(device: Any) -> torch.device:
    return torch.device(devices.NAME, devices.index_of(device))


class Stream:
    """All work runs in the order in which it was asked for, so no stream ever has to wait for another."""

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.device = device_of(device)

    @property
    def cuda_stream(self) -> Any:
        """Only a launch of a CUDA kernel needs it, so this fails as starting CUDA does."""
        return private.start_cuda()

    def synchronize(self) -> None:
        module.synchronize(self.device)

    def query(self) -> bool:
        self.synchronize()
        return True

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class Event:
    """One that is timed waits for the GPU when it is recorded."""

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._is_timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        if self._is_timed:
            self.synchronize()
            self._seconds = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        module.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("Both events must be made with enable_timing=True, and recorded.")
        return 1000 * (end_event._seconds - self._seconds)


class _TensorType(type):
    """torch.cuda.FloatTensor and its kin."""

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        return getattr(torch, cls.__name__)(*args).to(device_of(device))

    def __instancecheck__(cls, instance: Any) -> bool:
        is_ours = isinstance(instance, torch.Tensor) and instance.device.type == devices.NAME
        return is_ours and instance.dtype == getattr(torch, cls.__name__).dtype


def _properties(device: Any = None) -> SimpleNamespace:
    adapter = module.get_device_properties(device)
    return SimpleNamespace(
        name=adapter.name,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        total_memory=module.mem_get_info(device)[1],
        multi_processor_count=adapter.compute_units,
        is_integrated=adapter.unified_memory,
        warp_size=adapter.subgroup_size,
    )


def _max_memory_reserved(device: Any = None) -> int:
    """A lower bound, as only the peak of what was allocated is kept."""
    return max(module.memory_reserved(device), module.max_memory_allocated(device))


def _memory_stats(device: Any = None) -> dict[str, int]:
    allocated = module.memory_allocated(device), module.max_memory_allocated(device)
    reserved = module.memory_reserved(device), _max_memory_reserved(device)
    return {
        f"{kind}_bytes.all.{when}": count
        for kind, counts in {"active": allocated, "allocated": allocated, "reserved": reserved}.items()
        for when, count in zip(("current", "peak"), counts, strict=True)
    }


def _memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return "\n".join(f"{name}: {count >> 20} MiB" for name, count in _memory_stats(device).items())


def _set_device(device: Any) -> None:
    """Checks that the device exists. It does not become the current one."""
    with module.device(device):
        pass


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def for_everyone() -> dict[str, Any]:
    """What a library calls once it has been handed a device named "cuda"."""
    same = "current_device empty_cache max_memory_allocated mem_get_info memory_allocated memory_reserved synchronize"
    return {name: getattr(module, name) for name in same.split()} | {
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), module.reset_peak_memory_stats),
        **dict.fromkeys(("ipc_collect", "reset_accumulated_memory_stats", "set_per_process_memory_fraction"), _nothing),
        "max_memory_reserved": _max_memory_reserved,
        "memory_stats": _memory_stats,
        "memory_summary": _memory_summary,
        "set_device": _set_device,
        "device": module.device,
    }


def for_chosen_callers() -> dict[str, Any]:
    """What would send a library down its paths for CUDA."""
    same = "device_count get_device_name get_rng_state is_available is_initialized manual_seed manual_seed_all"
    return {name: getattr(module, name) for name in (*same.split(), "set_rng_state")} | {
        **{f"{kind}Tensor": _TensorType(f"{kind}Tensor", (), {"__module__": "torch.cuda"}) for kind in _TENSOR_TYPES},
        **dict.fromkeys(("Stream", "current_stream", "default_stream"), Stream),
        "Event": Event,
        "stream": contextlib.nullcontext,
        "set_stream": _nothing,
        "init": _nothing,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_capability": lambda device=None: CAPABILITY,
        "get_device_properties": _properties,
        "can_device_access_peer": lambda device, peer_device: False,
    }
