"""Real GPUs' heaps and memory types, put in front of the driver that the tests run on."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from runtime.checks import seeded
from vk_runtime.backend import devices
from vk_runtime.backend.tensors import block_of
from vk_runtime.driver import memory_types
from vk_runtime.driver.adapter import describe, handles
from vk_runtime.driver.api import vk
from vk_runtime.driver.errors import OutOfDeviceMemory
from vk_runtime.driver.memory_types import DEVICE_LOCAL, HOST_CACHED, HOST_COHERENT, HOST_VISIBLE, MemoryType

MIB = 1 << 20
LOCAL, UNCACHED = DEVICE_LOCAL, HOST_VISIBLE | HOST_COHERENT
CACHED = UNCACHED | HOST_CACHED

# Each heap's size in MiB, with its types.
RADEON_WITHOUT_BAR = [(256, [LOCAL | UNCACHED]), (16384, [UNCACHED, CACHED]), (7936, [LOCAL])]
APU_ON_WINDOWS = [(256, [LOCAL]), (7936, [UNCACHED, CACHED]), (256, [LOCAL | UNCACHED])]
APU_ON_RADV = [(32768, [UNCACHED, CACHED]), (65536, [LOCAL, LOCAL | UNCACHED])]
TWO_LOCAL_HEAPS = [(65536, [LOCAL]), (16384, [UNCACHED, CACHED]), (32768, [LOCAL | UNCACHED])]
METEOR_LAKE = [(2048, [LOCAL | UNCACHED, LOCAL | HOST_VISIBLE | HOST_CACHED])]
IRIS_XE = [(2048, [LOCAL, LOCAL | UNCACHED, LOCAL | CACHED])]


class Driver:
    """Holds each heap to its size, maps only what may be mapped, and hides writes to incoherent memory till asked."""

    def __init__(self, heaps, patch, handle):
        self._real_type = memory_types.for_host(memory_types.offered(handle))
        listed = [(heap, size * MIB, flags) for heap, (size, types) in enumerate(heaps) for flags in types]
        self.types = [MemoryType(number, *each) for number, each in enumerate(listed)]
        self.used, self.refused_heaps = Counter(), set()
        self._allocations, self._stale, self._real = {}, {}, {}
        for name in [name for name in dir(self) if name.startswith("vk")]:
            self._real[name] = getattr(vk, name)
            patch.setattr(vk, name, getattr(self, name))

    def vkGetPhysicalDeviceMemoryProperties(self, handle):
        return SimpleNamespace(
            memoryHeaps={each.heap: SimpleNamespace(size=each.heap_size) for each in self.types},
            memoryTypes=[SimpleNamespace(heapIndex=each.heap, propertyFlags=each.flags) for each in self.types],
            memoryTypeCount=len(self.types),
        )

    def vkGetBufferMemoryRequirements(self, *arguments):
        return SimpleNamespace(size=self._real["vkGetBufferMemoryRequirements"](*arguments).size, memoryTypeBits=-1)

    def vkAllocateMemory(self, device, request, callbacks):
        kind, size = self.types[request.memoryTypeIndex], request.allocationSize
        if self.used[kind.heap] + size > kind.heap_size or kind.heap in self.refused_heaps:
            raise OutOfDeviceMemory("The heap is full.")
        self.used[kind.heap] += size
        request.memoryTypeIndex = self._real_type.number
        memory = self._real["vkAllocateMemory"](device, request, callbacks)
        self._allocations[memory] = kind
        return memory

    def vkMapMemory(self, device, memory, offset, size, flags):
        assert self._allocations[memory].has(HOST_VISIBLE)
        mapped = self._real["vkMapMemory"](device, memory, offset, size, flags)
        if self._allocations[memory].coherent:
            return mapped
        self._stale[memory] = bytearray(size), mapped
        return self._stale[memory][0]

    def vkInvalidateMappedMemoryRanges(self, device, count, ranges):
        [each] = ranges
        assert each.offset % 256 == each.size % 256 == 0
        seen, real = self._stale[each.memory]
        seen[each.offset : each.offset + each.size] = real[each.offset : each.offset + each.size]


@pytest.fixture
def gpu(open_device, monkeypatch):
    """Opens a GPU with these heaps."""

    def opened(heaps, kind="integrated", **environment):
        index = open_device().index
        driver = Driver(heaps, monkeypatch, handles()[index])
        total = describe(index).total_memory if kind == "integrated" else heaps[-1][0] * MIB
        reports = {"kind": kind, "unified_memory": kind == "integrated", "has_memory_budget": False}
        open_device(reports=reports | {"total_memory": total}, **environment)
        return driver

    return opened


def read_from(tensor):
    """The type of the memory that the host reads a tensor from."""
    device = devices.gpu().device
    [(_, window)] = device.transfers.download(block_of(tensor), 0, tensor.nbytes)
    chunks = [chunk for pool in (device.vram, device.host, device.readback) for chunk, _ in pool._chunks.values()]
    [chunk] = [chunk for chunk in chunks if chunk.mapped is not None and chunk.mapped.obj is window.obj]
    return chunk.type


@pytest.mark.parametrize(("heaps", "gibibytes"), [(APU_ON_WINDOWS, 8.25), (APU_ON_RADV, 96), (TWO_LOCAL_HEAPS, 112)])
def test_an_integrated_gpu_has_all_of_its_heaps(gpu, heaps, gibibytes):
    gpu(heaps)
    free, total = torch.vk.mem_get_info()
    assert total == gibibytes * 1024 * MIB == free + 256 * MIB


def test_tensors_fill_one_heap_after_another(gpu):
    driver = gpu([(16, [LOCAL]), (200, [UNCACHED, CACHED]), (15, [LOCAL | UNCACHED])])
    values = [seeded(MIB, seed=seed) for seed in range(10)]
    doubled = [value.to("vk").mul_(2) for value in values]
    torch.vk.synchronize()
    assert devices.gpu().device.queue.spilled == 0
    assert driver.used[0] > 8 * MIB and driver.used[1] > 16 * MIB and driver.used[2] > 0
    assert all(result.cpu().equal(value * 2) for result, value in zip(doubled, values, strict=True))


def test_a_heap_that_the_driver_refuses_is_passed_over(gpu):
    gpu(APU_ON_WINDOWS).refused_heaps |= {0, 2}
    assert seeded(MIB).to("vk").cpu().equal(seeded(MIB))
    assert devices.gpu().device.queue.spilled == 0


def test_transfers_go_on_when_tensors_fill_an_integrated_gpu(gpu):
    gpu(METEOR_LAKE)
    device = devices.gpu().device
    tensor = seeded(MIB).to("vk")
    held = []
    while (room := device.vram.heap.room() & -MIB) > 0:
        held.append(device.vram.allocate(min(room, 512 * MIB)))
    tensor.mul_(2).copy_(seeded(MIB, seed=1))
    assert tensor.cpu().equal(seeded(MIB, seed=1))


def test_a_memory_limit_leaves_an_integrated_gpu_its_shared_heap(gpu):
    gpu(APU_ON_WINDOWS, VKRT_MEMORY_LIMIT="4G")
    assert torch.vk.mem_get_info()[0] > 3.8 * 1024 * MIB


@pytest.mark.parametrize("heaps", [APU_ON_WINDOWS, APU_ON_RADV, METEOR_LAKE, IRIS_XE])
def test_results_are_read_from_cached_memory(gpu, heaps):
    gpu(heaps)
    for size in (1, 1025, 5 * MIB + 3):
        for seed in (0, 1):
            assert (seeded(size, seed=seed).to("vk") * 2).cpu().equal(seeded(size, seed=seed) * 2)
    assert read_from(seeded(MIB).to("vk")).has(HOST_CACHED)


def test_a_small_window_onto_vram_is_not_taken_for_all_of_it(gpu):
    driver = gpu(RADEON_WITHOUT_BAR, kind="discrete")
    assert [each.heap for each in memory_types.for_tensors(driver.types, unified=False)] == [2]
    assert seeded(MIB).to("vk").cpu().equal(seeded(MIB))
    assert driver.used[0] == 0 and driver.used[2] > 0
    assert torch.vk.mem_get_info()[0] > 7 << 30
