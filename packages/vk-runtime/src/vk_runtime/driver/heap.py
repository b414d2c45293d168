"""Vulkan allocations, and how many more the driver has room for."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any, Literal

from . import memory_types
from .adapter import Adapter, handles
from .api import chain, vk
from .errors import OutOfDeviceMemory
from .memory_types import HOST_CACHED, MemoryType

_DESKTOP_RESERVE = 256 << 20
_BUDGET_LIFETIME = 0.1  # seconds; asking the driver is slow
_LARGEST_ATOM = 256  # Vulkan's bound on nonCoherentAtomSize


@dataclass(eq=False)
class Chunk:
    """One allocation, with the buffer that covers it."""

    memory: Any
    buffer: Any
    address: int
    size: int
    mapped: memoryview | None
    type: MemoryType | None = None

    @property
    def cached(self) -> bool:
        """Whether the host can read it quickly."""
        return self.mapped is not None and (self.type is None or self.type.has(HOST_CACHED))


class Heap:
    """The memory for one purpose: the card's own, or the part of the computer's that the card can reach.

    On an integrated GPU, that for tensors spans all of Vulkan's heaps.
    """

    def __init__(
        self, device: Any, adapter: Adapter, families: list[int], purpose: Literal["tensors", "host", "readback"]
    ) -> None:
        self._device, self._families = device, families
        self._adapter = adapter

        probe = self._buffer(256)
        allowed = vk.vkGetBufferMemoryRequirements(device, probe).memoryTypeBits
        vk.vkDestroyBuffer(device, probe, None)
        types = memory_types.offered(handles()[adapter.index], allowed)
        if purpose == "tensors":
            self._types = memory_types.for_tensors(types, adapter.unified_memory or adapter.kind == "integrated")
            self.total = adapter.total_memory
        else:
            self._types = [memory_types.for_host(types) if purpose == "host" else memory_types.for_readback(types)]
            self.total = self._types[0].heap_size
        self._maps = [
            each for each in self._types if purpose != "tensors" or (adapter.unified_memory and each.coherent)
        ]
        self.mapped = bool(self._maps)
        """Whether some of its chunks may be."""

        # Transfers must go on when tensors have taken all else, so they may dip into the reserve that those leave.
        after_tensors = purpose == "readback" or (purpose == "host" and adapter.unified_memory)
        self._reserve = 0 if after_tensors else min(_DESKTOP_RESERVE, self.total // 32)
        self.reserved = 0
        self._ours, self._foreign = dict.fromkeys(self._types, 0), dict.fromkeys(self._types, 0)
        self._asked = -_BUDGET_LIFETIME

    def room(self, *, fresh: bool = False) -> int:
        """Bytes that can still be allocated, beside other programs and a reserve for the desktop."""
        if self._adapter.has_memory_budget and (fresh or time.monotonic() - self._asked > _BUDGET_LIFETIME):
            budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
            vk.vkGetPhysicalDeviceMemoryProperties2(
                handles()[self._adapter.index], chain(vk.VkPhysicalDeviceMemoryProperties2(), budget)
            )
            self._asked = time.monotonic()
            for each in self._types:
                free = budget.heapBudget[each.heap] - budget.heapUsage[each.heap]
                self._foreign[each] = max(0, each.heap_size - free - self._ours[each])
        return max(0, min(self.total - self._reserve - self.reserved, sum(map(self._room_in, self._types))))

    def _room_in(self, kind: MemoryType) -> int:
        """The reserve lies in the heap that fills last, which is where the host's memory is too."""
        reserve = self._reserve if kind is self._types[-1] else 0
        return max(0, kind.heap_size - self._foreign[kind] - self._ours[kind] - reserve)

    def allocate(self, size: int) -> Chunk:
        if size > self._adapter.max_allocation:
            raise OutOfDeviceMemory(f"The driver allocates at most {self._adapter.max_allocation} bytes at once.")
        for each in self._types:
            if size <= self._room_in(each):
                with contextlib.suppress(OutOfDeviceMemory):
                    return self._allocate(each, size)
        raise OutOfDeviceMemory(f"The GPU is out of memory: its driver has no room for {size} more bytes.")

    def _allocate(self, kind: MemoryType, size: int) -> Chunk:
        buffer = self._buffer(size)
        addressed = vk.VkMemoryAllocateFlagsInfo(flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        request = vk.VkMemoryAllocateInfo(
            allocationSize=vk.vkGetBufferMemoryRequirements(self._device, buffer).size, memoryTypeIndex=kind.number
        )
        try:
            memory = vk.vkAllocateMemory(self._device, chain(request, addressed), None)
        except BaseException:
            vk.vkDestroyBuffer(self._device, buffer, None)
            raise
        vk.vkBindBufferMemory(self._device, buffer, memory, 0)
        subject = vk.VkBufferDeviceAddressInfo(buffer=buffer)
        address = vk.lib.vkGetBufferDeviceAddress(self._device, vk.ffi.addressof(subject))
        mapped = memoryview(vk.vkMapMemory(self._device, memory, 0, size, 0)) if kind in self._maps else None
        self.reserved += size
        self._ours[kind] += size
        return Chunk(memory, buffer, address, size, mapped, kind)

    def free(self, chunk: Chunk) -> None:
        assert chunk.type is not None
        vk.vkDestroyBuffer(self._device, chunk.buffer, None)
        vk.vkFreeMemory(self._device, chunk.memory, None)
        self.reserved -= chunk.size
        self._ours[chunk.type] -= chunk.size

    def invalidate(self, chunk: Chunk, offset: int, nbytes: int) -> None:
        """Lets the host see what the GPU wrote. `offset` is a span's."""
        if chunk.type is not None and not chunk.type.coherent:
            size = (nbytes + _LARGEST_ATOM - 1) & -_LARGEST_ATOM
            stale = vk.VkMappedMemoryRange(memory=chunk.memory, offset=offset, size=size)
            vk.vkInvalidateMappedMemoryRanges(self._device, 1, [stale])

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
