"""Large uploads run beside the kernels, and each kernel still reads the weight that was meant for it."""

from types import SimpleNamespace

import pytest
import torch

from runtime.checks import seeded
from vk_runtime.backend import devices
from vk_runtime.driver import device, transfer, uploads
from vk_runtime.driver.api import vk


@pytest.fixture
def commands(open_device, monkeypatch):
    monkeypatch.setattr(transfer, "_PAGE_BYTES", 1 << 16)
    monkeypatch.setattr(uploads, "SMALLEST", 1 << 12)
    open_device(VKRT_MEMORY_LIMIT="64M")
    return devices.gpu().device.commands


def test_streamed_weights_that_share_memory_and_pages(commands):
    weights = [seeded(40 + 17 * (number % 3), 1024, seed=number) for number in range(60)]
    total = torch.zeros(1024, device="vk")
    for weight in weights:
        total = total * 0.5 + weight.to("vk")[-1] + weight.to("vk")[0]
    expected = torch.zeros(1024)
    for weight in weights:
        expected = expected * 0.5 + weight[-1] + weight[0]
    assert torch.equal(total.cpu(), expected)
    assert commands.upload_timeline.submitted >= 2 * len(weights)
    assert torch.vk.max_memory_allocated() < sum(weight.nbytes for weight in weights) / 4


def test_an_upload_waits_for_its_memory_alone_and_its_reader_for_it(commands, monkeypatch):
    """A software driver has one queue, so the order is read from the semaphores that a card would obey."""
    sent, send = [], commands.send

    def noting(timeline, buffer, value, other, after):
        sent.append((timeline is commands.upload_timeline, value, after))
        send(timeline, buffer, value, other, after)

    monkeypatch.setattr(commands, "send", noting)
    source = seeded(4096)
    first, busy = source.to("vk"), torch.ones(3, device="vk")
    read = first[:8] + 1
    torch.vk.synchronize()
    [(_, ticket, _), (_, reader, needs)] = sent[0], sent[-1]
    assert needs == ticket

    del first
    later = busy + 1
    torch.vk.synchronize()
    second = source.to("vk")  # takes the first one's memory
    is_upload, _, after = sent[-1]
    assert is_upload and reader - 2 <= after <= reader < commands.timeline.submitted
    assert torch.equal(second.cpu(), source) and torch.equal(read.cpu(), source[:8] + 1) and later.sum() == 6


@pytest.mark.parametrize(
    ("families", "expected"),
    [
        (
            [("GRAPHICS COMPUTE TRANSFER", 16), ("TRANSFER SPARSE_BINDING", 2), ("COMPUTE TRANSFER", 8)],
            ((2, 0), (1, 0)),
        ),
        ([("GRAPHICS COMPUTE TRANSFER", 1), ("COMPUTE TRANSFER", 4), ("SPARSE_BINDING", 1)], ((1, 0), (1, 1))),
        ([("GRAPHICS COMPUTE TRANSFER", 1)], ((0, 0), (0, 0))),
    ],
)
def test_choice_of_queues(families, expected):
    def family(names, count):
        flags = sum(getattr(vk, f"VK_QUEUE_{name}_BIT") for name in names.split())
        return SimpleNamespace(queueFlags=flags, queueCount=count)

    assert device._choose_queues([family(*each) for each in families]) == expected
