"""Tensors and grids past a driver's limits are split or take the fallback. They never wrap."""

import pytest
import torch
from torch.nn import functional

import qlinear_op
import vk_runtime
from runtime.checks import assert_close, check, seeded
from vk_runtime.kernels.core import plan

MIB = 1 << 20
OVERSIZED = "a tensor passes the driver's largest allocation"


@pytest.fixture
def small_allocations(open_device):
    open_device(reports={"max_allocation": 32 * MIB}, VKRT_STRICT="0")
    vk_runtime.statistics.take()


def reasons():
    return {entry.split(": ")[1] for entry in vk_runtime.statistics.take()["cpu"]}


def test_a_tensor_past_the_allocation_size_takes_the_fallback(small_allocations):
    def results(table, rows):
        table[5] = 7
        table[-2:].mul_(2)
        grown = table[0].repeat(len(table), 1).add_(table)
        picked = functional.embedding(rows, table)
        return picked * 2, functional.linear(picked, table), grown.t().sum(1), table.half()[-3:], table.clone()[4:7]

    table, rows = torch.arange(9 * MIB).remainder(5).float().view(-1, 1024), torch.tensor([5, 0, 9215])
    for actual, expected in zip(results(table.to("vk"), rows.to("vk")), results(table, rows), strict=True):
        assert actual.device.type == "vk" and actual.cpu().equal(expected)
    counts = vk_runtime.statistics.take()
    assert {entry.split(": ")[1] for entry in counts["cpu"]} == {OVERSIZED}
    assert counts["gpu"]["elementwise"], "small results return to the GPU"


def test_a_broadcast_past_the_allocation_size(small_allocations):
    row = seeded(1024)
    spread = row.to("vk").expand(9216, -1)
    assert spread.cpu().equal(row.expand(9216, -1))
    assert (spread * 2)[-1].cpu().equal(row * 2)
    assert not reasons()


@pytest.mark.parametrize("limit", ["allocation", "index"])
def test_a_layer_whose_result_is_too_large_is_computed_on_the_gpu(open_device, monkeypatch, limit):
    """As in a long video's transformer. Under VKRT_STRICT, with results of 1.1 MiB whose thirds and halves fit."""

    def block(x, fused, down, packed):
        qkv = functional.linear(x, fused, fused[:, 0])
        q, k, v = (part.unflatten(-1, (8, 48)).transpose(1, 2) for part in qkv.split(384, -1))
        q.mul_(0.125)
        attended = functional.scaled_dot_product_attention(q, k, v)
        gate, up = qlinear_op.linear(x, qlinear_op.Packed(packed, "plain", 1152, 16)).chunk(2, -1)
        hidden = functional.rms_norm(functional.gelu(qkv), [1152])
        return qkv, attended, functional.silu(gate).mul_(up), functional.linear(hidden, down), 2 - qkv

    open_device(reports={"max_allocation": MIB} if limit == "allocation" else None, VKRT_TIER="portable")
    if limit == "index":
        monkeypatch.setattr(plan, "LARGEST_INDEX", MIB // 4)
    operands = seeded(1, 250, 16), seeded(1152, 16) / 4, seeded(8, 1152), seeded(1152, 16).to(torch.float8_e4m3fn)
    for actual, expected in zip(block(*(each.to("vk") for each in operands)), block(*operands), strict=True):
        assert actual.stride() == expected.stride() or actual.dim() == 4
        assert_close(actual, expected.double(), 2e-5)


def test_a_caller_that_can_tile_is_asked_to(small_allocations):
    row = seeded(1024).to("vk")
    with torch.vk.vram_only(), pytest.raises(torch.OutOfMemoryError, match="at once"):
        row.repeat(9216, 1)
    assert not reasons()


def test_a_tensor_that_fits_nowhere_is_refused(small_allocations):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 42, device="vk")


def test_grids_past_the_workgroup_count_are_split(open_device):
    def results(x, weight, image, kernel):
        heads = x.view(1, 4, -1, 32)[:, :, :160]
        attended = functional.scaled_dot_product_attention(heads, heads, heads)
        return x + x, x.sum(1), functional.linear(x, weight), x.softmax(1), attended, functional.conv2d(image, kernel)

    open_device(reports={"max_groups": 2}, VKRT_TIER="portable")
    check(results, seeded(640, 32), seeded(32, 32), seeded(1, 8, 32, 32), seeded(8, 8, 3, 3), noise=2e-5)


def test_offsets_past_32_bits_are_split_or_take_the_fallback(open_device, monkeypatch):
    open_device(VKRT_STRICT="0")
    monkeypatch.setattr(plan, "LARGEST_INDEX", 1000)
    x = seeded(64, 64)
    check(lambda x: x + x.t(), x, kind="elementwise")
    there = x.to("vk")
    assert_close(there @ there, x.double() @ x.double())
    assert_close(there[torch.tensor([63, 0])], x[[63, 0]])
    assert_close(there.sum(0), x.double().sum(0))
    assert reasons() == {"a tensor passes 2^31 elements"}


def test_a_tensor_over_4_gib(open_device):
    adapter = open_device(VKRT_STRICT="0")
    if adapter.kind == "cpu" or adapter.total_memory < 7 << 30:
        pytest.skip("needs a GPU of 8 GB")
    rows = 4100
    vk_runtime.statistics.take()
    x = torch.zeros(rows, MIB, dtype=torch.uint8, device="vk")
    x += (torch.arange(rows, device="vk") % 251).byte()[:, None]
    x[-1, -3:] = torch.tensor([1, 2, 3], dtype=torch.uint8)
    expected = (torch.arange(rows) % 251).byte()
    assert x[:, 0].cpu().equal(expected) and x[:, -4].cpu().equal(expected)
    assert (x[-1, -3:] + 1).tolist() == [2, 3, 4]
    assert x.view(torch.int32)[torch.tensor([4098, 2]), 5].tolist() == [0x01010101 * (4098 % 251), 0x02020202]
    assert reasons() <= (set() if x.nbytes <= adapter.max_allocation else {OVERSIZED})
