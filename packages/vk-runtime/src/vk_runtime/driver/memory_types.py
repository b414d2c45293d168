"""Which of a GPU's memory types serve tensors, staging and read-back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .api import vk

DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 1, 2, 4, 8
_ORDINARY = DEVICE_LOCAL | HOST_VISIBLE | HOST_COHERENT | HOST_CACHED


class MemoryType(NamedTuple):
    number: int
    heap: int
    heap_size: int
    flags: int

    def has(self, flags: int) -> bool:
        return self.flags & flags == flags

    @property
    def coherent(self) -> bool:
        """The host can map it, and needs no flush."""
        return self.has(HOST_VISIBLE | HOST_COHERENT)


def offered(handle: Any, allowed: int = -1) -> list[MemoryType]:
    """`allowed` has a bit for each type that may be listed."""
    memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
    listed = [(number, memory.memoryTypes[number]) for number in range(memory.memoryTypeCount)]
    return [
        MemoryType(number, each.heapIndex, memory.memoryHeaps[each.heapIndex].size, each.propertyFlags)
        for number, each in listed
        if allowed >> number & 1 and not each.propertyFlags & ~_ORDINARY
    ]


def for_tensors(types: Sequence[MemoryType], unified: bool) -> list[MemoryType]:
    """A type for each heap that holds tensors, in the order in which to fill them.

    A card has one: its largest, and not the small window that the host has onto it. An integrated GPU's heaps are all
    the computer's own memory, however its driver divides it, so all serve.
    """

    def merit(each: MemoryType) -> tuple[int, ...]:
        local = each.has(DEVICE_LOCAL)
        # Outside its own heaps, a GPU reaches cached memory only by way of the processor's cache, which is slow.
        return local, each.heap_size, each.coherent == unified, each.has(HOST_CACHED) == local

    best: dict[int, MemoryType] = {}
    for each in sorted(types, key=merit, reverse=True):
        best.setdefault(each.heap, each)
    return list(best.values())[: None if unified else 1]


def for_host(types: Sequence[MemoryType]) -> MemoryType:
    """For staging, and for tensors that VRAM has no room for."""
    coherent = [each for each in types if each.coherent]  # Vulkan guarantees one
    return max(coherent, key=lambda each: (not each.has(DEVICE_LOCAL), each.heap_size, each.has(HOST_CACHED)))


def for_readback(types: Sequence[MemoryType]) -> MemoryType:
    """The processor reads uncached memory dozens of times slower. Some GPUs' only cached type is not coherent."""
    visible = [each for each in types if each.has(HOST_VISIBLE)]
    return max(
        visible, key=lambda each: (each.has(HOST_CACHED), each.coherent, not each.has(DEVICE_LOCAL), each.heap_size)
    )
