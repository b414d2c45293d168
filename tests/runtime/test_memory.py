"""The allocator, and what happens when memory runs out."""

import itertools
import random

import pytest
import torch

import vk_runtime
from vk_runtime.backend import devices
from vk_runtime.driver.api import vk
from vk_runtime.driver.errors import OutOfDeviceMemory
from vk_runtime.driver.heap import Chunk
from vk_runtime.driver.memory import ALIGNMENT, Pool

MIB = 1 << 20


def filled(mebibytes, value=1.0):
    tensor = torch.full((mebibytes * MIB // 4,), value, device="vk")
    torch.vk.synchronize()
    return tensor


class PaperHeap:
    """Hands out adjacent addresses, so that a hole could wrongly cross from one chunk to the next."""

    def __init__(self, total):
        self.total, self.reserved, self.next = total, 0, ALIGNMENT

    def room(self, fresh):
        return self.total - self.reserved

    def allocate(self, size):
        self.reserved, self.next = self.reserved + size, self.next + size
        return Chunk(None, None, self.next - size, size, None)

    def free(self, chunk):
        self.reserved -= chunk.size


@pytest.mark.parametrize("seed", range(5))
def test_spans_never_overlap_and_all_memory_returns(seed):
    choose, spans, refusals = random.Random(seed), [], 0
    pool = Pool(PaperHeap(64 * MIB), wait=lambda epoch: None)
    for _ in range(1500):
        if spans and choose.random() < 0.45:
            span = spans.pop(choose.randrange(len(spans)))
            span.returns.append(span)
            continue
        nbytes = choose.choice([0, 4096, 2 * MIB, int(2 ** choose.uniform(0, 26))])
        try:
            spans.append(span := pool.allocate(nbytes))
        except OutOfDeviceMemory:
            refusals += 1
            continue
        assert span.size >= nbytes and span.address % ALIGNMENT == 0
        assert 0 <= span.offset <= span.chunk.size - span.size
        bounds = sorted((span.address, span.address + span.size) for span in spans)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(bounds))
        assert pool.allocated == sum(span.size for span in spans) and pool.heap.reserved <= pool.heap.total
    assert refusals
    for span in spans:
        span.returns.append(span)
    assert pool.allocate(64 * MIB).size == pool.heap.reserved


def test_memory_is_reused_and_goes_back_to_the_driver(open_device):
    open_device(VKRT_MEMORY_LIMIT="256M")
    free, total = torch.vk.mem_get_info()
    assert 0.9 * total < free < total == 256 * MIB, "a reserve is kept for the desktop"
    view = filled(16)[5:]
    assert torch.vk.memory_allocated() == 16 * MIB and torch.vk.mem_get_info()[0] == free - 16 * MIB
    del view
    assert torch.vk.memory_allocated() == 0
    filled(16)
    assert torch.vk.memory_reserved() == 16 * MIB
    torch.vk.empty_cache()
    assert torch.vk.memory_reserved() == 0 and torch.vk.mem_get_info()[0] == free


def test_cached_memory_is_released_before_anything_spills(open_device):
    open_device(VKRT_MEMORY_LIMIT="32M")
    for mebibytes in (12, 14, 30, 2, 29):
        filled(mebibytes)
    assert vk_runtime.statistics.take()["spilled_bytes"] == 0


def test_what_does_not_fit_spills_and_the_gpu_still_computes(open_device):
    open_device(VKRT_MEMORY_LIMIT="8M")
    first, second = filled(6, 1.0), filled(6, 2.0)
    assert (first + second).cpu().eq(3).all()
    counts = vk_runtime.statistics.take()
    assert counts["spilled_bytes"] == 12 * MIB and counts["gpu"] == {"elementwise": 3}
    assert torch.vk.memory_reserved() <= 8 * MIB


def test_a_caller_that_retries_gets_the_error_at_once(open_device):
    open_device(VKRT_MEMORY_LIMIT="8M")
    kept = filled(6)
    with torch.vk.vram_only():
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            kept + kept
        assert (kept[:1024] + kept[:1024]).cpu().eq(2).all()


def test_a_refusal_by_the_driver_spills_too(open_device, monkeypatch):
    open_device(VKRT_MEMORY_LIMIT="256M")

    def refuse(size):
        raise OutOfDeviceMemory("Another program was quicker.")

    monkeypatch.setattr(devices.gpu().device.vram.heap, "allocate", refuse)
    assert filled(2).cpu().eq(1).all()
    assert vk_runtime.statistics.take()["spilled_bytes"] == 2 * MIB


def test_lack_of_host_memory_is_told_apart_and_leaves_vram_alone(open_device, monkeypatch):
    open_device(VKRT_MEMORY_LIMIT="8M")
    kept = filled(6)
    with monkeypatch.context() as patch:
        for pool in (devices.gpu().device.host, devices.gpu().device.readback):
            patch.setattr(pool.heap, "total", 0)
        lost = kept + kept
        for use in (torch.vk.synchronize, lost.cpu, lambda: lost + 1, kept.cpu):
            with pytest.raises(vk_runtime.OutOfHostMemory) as caught:
                use()
            assert not isinstance(caught.value, torch.OutOfMemoryError)
    assert kept.cpu().eq(1).all()


def test_the_budget_notices_other_programs(open_device, monkeypatch):
    total = open_device(reports={"has_memory_budget": True}).total_memory
    heap = devices.gpu().device.vram.heap

    def report(handle, properties):
        budget = vk.ffi.cast("VkPhysicalDeviceMemoryBudgetPropertiesEXT *", properties.pNext)
        budget.heapBudget = [left] * 16

    monkeypatch.setattr(vk, "vkGetPhysicalDeviceMemoryProperties2", report)
    left = total
    alone = heap.room(fresh=True)
    left = total - 300 * MIB
    assert heap.room(fresh=True) == alone - 300 * MIB


def test_the_heap_serves_where_there_is_no_budget(open_device):
    total = open_device(reports={"has_memory_budget": False}).total_memory
    assert total - 256 * MIB <= torch.vk.mem_get_info()[0] < total
