"""torch.vk. Names and meanings follow torch.cuda."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..driver.adapter import Adapter
from ..driver.errors import VulkanUnavailable
from . import devices
from .devices import DeviceLike
from .tensors import vram_only as vram_only
from .tensors import write_count as write_count


def device_count() -> int:
    try:
        return len(devices.adapters())
    except VulkanUnavailable:
        return 0


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return bool(devices.opened())


def current_device() -> int:
    """Always 0: PyTorch cannot switch the current device of a backend that is written in Python."""
    return 0


@contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    """Checks that the device exists. It does not become the current one, so name it wherever it is meant."""
    if device != -1:
        devices.index_of(device)
    yield


def get_device_properties(device: DeviceLike = None) -> Adapter:
    """Raises VulkanUnavailable, with the cause and the remedy, when there is no device."""
    return devices.adapters()[devices.index_of(device)]


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name


def _opened(device: DeviceLike) -> list[devices.Gpu]:
    return devices.opened() if device is None else [devices.gpu(device)]


def synchronize(device: DeviceLike = None) -> None:
    """Waits for one device or, by default, all."""
    for gpu in _opened(device):
        gpu.device.synchronize()


def empty_cache() -> None:
    for gpu in devices.opened():
        gpu.device.empty_cache()


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """Bytes that can still be had from the driver, and the card's total."""
    heap = devices.gpu(device).device.vram.heap
    return heap.room(), heap.total


def memory_allocated(device: DeviceLike = None) -> int:
    """A tensor counts from when the work that first touches it is sent to the GPU, at the latest by synchronize()."""
    return devices.gpu(device).device.vram.allocated


def memory_reserved(device: DeviceLike = None) -> int:
    return devices.gpu(device).device.vram.heap.reserved


def max_memory_allocated(device: DeviceLike = None) -> int:
    return devices.gpu(device).device.vram.peak


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    pool = devices.gpu(device).device.vram
    pool.peak = pool.allocated


def disable(kind: str, reason: str, device: DeviceLike = None) -> None:
    """Sends a kind of kernel to the CPU, until reset()."""
    if kind == "copy":
        raise ValueError("Copies cannot be disabled, as the CPU fallback needs them.")
    for index in range(device_count()) if device is None else [devices.index_of(device)]:
        devices.gpu(index).disabled[kind] = reason
    devices.changed()


def reset() -> None:
    """Closes every device, so that the next use reads the environment again and opens a fresh one.

    This is the way on after DeviceLost. Tensors from before raise DeviceLost when they are used.
    """
    devices.close_all()
    devices.adapters.cache_clear()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16, torch.float32]


# Random numbers come from the CPU's generator, so that a seed gives the same ones on both.


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    torch.set_rng_state(new_state)


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def _is_in_bad_fork() -> bool:
    return False
