"""Vulkan allocations, and how many more the driver has room for."""

import time
from dataclasses import dataclass
from typing import Any

from .adapter import Adapter, handles
from .api import chain, vk
from .errors import OutOfDeviceMemory

_DEVICE_LOCAL, _HOST_VISIBLE, _HOST_COHERENT, _HOST_CACHED = 1, 2, 4, 8
_MAPPABLE = _HOST_VISIBLE | _HOST_COHERENT
_ORDINARY = _DEVICE_LOCAL | _MAPPABLE | _HOST_CACHED
_DESKTOP_RESERVE = 256 << 20
_BUDGET_LIFETIME = 0.1  # seconds; asking the driver is slow


@dataclass(eq=False)
class Chunk:
    """One allocation, with the buffer that covers it."""

    memory: Any
    buffer: Any
    address: int
    size: int
    mapped: memoryview | None


class Heap:
    """The card's own memory or, with `host`, the part of the computer's that the card can reach."""

    def __init__(self, device: Any, adapter: Adapter, families: list[int], *, host: bool) -> None:
        self._device, self._families = device, families
        self._adapter = adapter
        self.reserved = 0
        self._asked, self._foreign = -_BUDGET_LIFETIME, 0

        probe = self._buffer(256)
        allowed = vk.vkGetBufferMemoryRequirements(device, probe).memoryTypeBits
        vk.vkDestroyBuffer(device, probe, None)
        memory = vk.vkGetPhysicalDeviceMemoryProperties(handles()[adapter.index])
        mapped = host or adapter.unified_memory

        def merit(number: int) -> tuple[int, ...]:
            flags = memory.memoryTypes[number].propertyFlags
            mappable = flags & _MAPPABLE == _MAPPABLE
            return (
                allowed >> number & 1 and not flags & ~_ORDINARY,
                mappable or not host,
                bool(flags & _DEVICE_LOCAL) != host,
                memory.memoryHeaps[memory.memoryTypes[number].heapIndex].size,  # not the 256 MiB window onto VRAM
                mappable == mapped,
                flags & _HOST_CACHED,
            )

        self._type = max(range(memory.memoryTypeCount), key=merit)
        self._index = memory.memoryTypes[self._type].heapIndex
        self._size = memory.memoryHeaps[self._index].size
        self.mapped = mapped and memory.memoryTypes[self._type].propertyFlags & _MAPPABLE == _MAPPABLE
        self.total = self._size if host else adapter.total_memory

    def room(self, *, fresh: bool = False) -> int:
        """Bytes that can still be allocated, beside other programs and a reserve for the desktop."""
        if self._adapter.has_memory_budget and (fresh or time.monotonic() - self._asked > _BUDGET_LIFETIME):
            budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
            vk.vkGetPhysicalDeviceMemoryProperties2(
                handles()[self._adapter.index], chain(vk.VkPhysicalDeviceMemoryProperties2(), budget)
            )
            free = budget.heapBudget[self._index] - budget.heapUsage[self._index]
            self._asked, self._foreign = time.monotonic(), max(0, self._size - free - self.reserved)
        usable = min(self.total, self._size - self._foreign) - min(_DESKTOP_RESERVE, self.total // 32)
        return max(0, usable - self.reserved)

    def allocate(self, size: int) -> Chunk:
        if size > self._adapter.max_allocation:
            raise OutOfDeviceMemory(f"The driver allocates at most {self._adapter.max_allocation} bytes at once.")
        buffer = self._buffer(size)
        addressed = vk.VkMemoryAllocateFlagsInfo(flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        request = vk.VkMemoryAllocateInfo(
            allocationSize=vk.vkGetBufferMemoryRequirements(self._device, buffer).size, memoryTypeIndex=self._type
        )
        try:
            memory = vk.vkAllocateMemory(self._device, chain(request, addressed), None)
        except BaseException:
            vk.vkDestroyBuffer(self._device, buffer, None)
            raise
        vk.vkBindBufferMemory(self._device, buffer, memory, 0)
        subject = vk.VkBufferDeviceAddressInfo(buffer=buffer)
        address = vk.lib.vkGetBufferDeviceAddress(self._device, vk.ffi.addressof(subject))
        mapped = memoryview(vk.vkMapMemory(self._device, memory, 0, size, 0)) if self.mapped else None
        self.reserved += size
        return Chunk(memory, buffer, address, size, mapped)

    def free(self, chunk: Chunk) -> None:
        vk.vkDestroyBuffer(self._device, chunk.buffer, None)
        vk.vkFreeMemory(self._device, chunk.memory, None)
        self.reserved -= chunk.size

    def _buffer(self, size: int) -> Any:
        usage = (
            vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
            | vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        )
        sharing = vk.VK_SHARING_MODE_CONCURRENT if len(self._families) > 1 else vk.VK_SHARING_MODE_EXCLUSIVE
        request = vk.VkBufferCreateInfo(size=size, usage=usage, sharingMode=sharing, pQueueFamilyIndices=self._families)
        return vk.vkCreateBuffer(self._device, request, None)
