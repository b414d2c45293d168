"""Choosing devices, and using two."""

import pytest
import torch

import vk_runtime
from runtime.checks import seeded


@pytest.fixture
def two(open_device):
    index = open_device().index
    open_device(PYTORCH_VULKAN_DEVICE=f"{index}, {index}")


def test_each_device_has_its_own_tensors_and_memory(two):
    assert torch.vk.device_count() == 2
    x = seeded(8, 8)
    second = x.to("vk:1")
    results = second + second, second.t(), second.clone(), torch.ones_like(second), second.new_empty(2)
    assert {result.device for result in results} == {torch.device("vk:1")}
    assert results[0].cpu().equal(x + x)
    assert torch.vk.memory_allocated(0) == 0 < torch.vk.memory_allocated("vk:1")
    made = torch.arange(8, device="vk:1"), torch.randn(8, device="vk:1"), torch.tensor([1], device="vk:1")
    assert {result.device.index for result in made} == {1}


def test_copies_between_devices(two):
    x = seeded(8, 8)
    first = x.to("vk:0")
    second = (first + first).t().to("vk:1")
    first[2:4].copy_((second + second)[:2])
    assert first[2:4].cpu().equal(x.t()[:2] * 4) and first[4:].cpu().equal(x[4:])
    layer = torch.nn.Linear(8, 8).to("vk:0").to("vk:1")
    assert layer.weight.device == second.device


def test_the_fallback_returns_to_its_own_device(two, monkeypatch):
    monkeypatch.delenv("VKRT_STRICT")
    assert torch.ones(2).to("vk:1").digamma().device == torch.device("vk:1")


def test_devices_do_not_mix(two):
    with pytest.raises(RuntimeError, match="vk:0 and vk:1"):
        torch.ones(8).to("vk:0") + torch.ones(8).to("vk:1")
    with pytest.raises(RuntimeError, match="There is no vk:2"):
        torch.ones(8).to("vk:2")


def test_a_device_is_found_by_part_of_its_name(open_device):
    name = open_device().name
    assert open_device(PYTORCH_VULKAN_DEVICE=f" {name[:6].upper()} ").name == name


@pytest.mark.parametrize(("text", "nbytes"), [("64M", 64 << 20), (" 0.5 GiB", 1 << 29), ("900kb", 900 << 10)])
def test_memory_limits(open_device, text, nbytes):
    assert open_device(VKRT_MEMORY_LIMIT=text).total_memory == nbytes


@pytest.mark.parametrize("variable", ["PYTORCH_VULKAN_DEVICE", "VKRT_TIER", "VKRT_MEMORY_LIMIT"])
def test_a_wrong_setting_is_named(open_device, variable):
    with pytest.raises(vk_runtime.VulkanUnavailable, match=f"{variable}.*'nonsense'"):
        open_device(**{variable: "nonsense"})
