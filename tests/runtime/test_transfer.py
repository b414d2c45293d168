"""Copies to, from and between devices."""

import pytest
import torch

import vk_runtime
from runtime.checks import laid_out, seeded
from vk_runtime.backend import devices
from vk_runtime.driver import transfer
from vk_runtime.kernels.core.storage import STORAGE

DTYPES = [*STORAGE, torch.uint64, torch.complex128, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]


@pytest.fixture(params=["", "256M"], ids=["as it is", "staged"])
def either_path(request, open_device):
    open_device(VKRT_MEMORY_LIMIT=request.param)


def test_every_bit_of_every_dtype_survives(either_path):
    for dtype in DTYPES:
        bits = torch.arange(256, dtype=torch.uint8).remainder(2 if dtype == torch.bool else 255)
        assert bits.view(dtype).to("vk").cpu().view(torch.uint8).equal(bits), dtype


def test_layouts_and_parts(either_path):
    for layout in ("contiguous", "permuted", "gapped", "shifted"):
        x = laid_out(seeded(5, 8), layout)
        there = x.to("vk")
        assert there.stride() == x.clone().stride() and there.cpu().equal(x)
    there, x = x.to("vk"), x.clone()
    for target in (there, x):
        target[1], target[:, 2], target[3:] = seeded(8), seeded(5), seeded(8, dtype=torch.float16)
    assert there.cpu().equal(x) and there[:, 2].cpu().equal(x[:, 2]) and there[4, 7].item() == x[4, 7]
    assert torch.empty(0, 3).to("vk").cpu().shape == (0, 3)


def test_an_upload_waits_its_turn(either_path):
    x, results = torch.empty(8, device="vk"), []
    for number in range(60):
        results.append(x.copy_(torch.full((8,), float(number))) + x)
    assert [result[0].item() for result in results] == list(range(0, 120, 2))


def test_large_copies_go_round_the_staging_ring(open_device, monkeypatch):
    monkeypatch.setattr(transfer, "_PAGE_BYTES", 4096)
    open_device(VKRT_MEMORY_LIMIT="256M")
    sources = [seeded(count) for count in (3, 20_001, 1000, 7777)]
    for there, source in zip([source.to("vk") for source in sources], sources, strict=True):
        assert there.cpu().equal(source)
    assert devices.gpu().device.host.allocated <= 5 * 4096


def test_the_narrower_dtype_crosses_the_bus(either_path):
    x = seeded(1024, dtype=torch.float16)
    vk_runtime.statistics.take()
    assert x.to("vk", torch.float32).cpu().equal(x.float()) and x.float().to("vk", torch.float16).cpu().equal(x)
    assert vk_runtime.statistics.take()["uploaded_bytes"] == 2 * x.nbytes


def test_shared_memory_needs_no_staging(open_device):
    if not open_device().unified_memory:
        pytest.skip("needs an integrated or a software GPU")
    x, host = seeded(1 << 20), devices.gpu().device.host
    before = host.heap.reserved
    assert (x.to("vk") * 2).cpu().equal(x * 2)
    assert host.heap.reserved == before and host.peak < 4096
