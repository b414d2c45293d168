"""A captured graph gives, on other inputs, the very bits that its function would; or else there is none."""

import pytest
import torch
import torch.nn.functional as F

import vk_runtime
from runtime.checks import assert_close, seeded
from vk_runtime.backend import devices
from vk_runtime.backend.recording import record, signature
from vk_runtime.driver import uploads


@pytest.fixture(autouse=True, params=["shared memory", "staged"])
def _device(request, open_device, monkeypatch):
    monkeypatch.setattr(uploads, "SMALLEST", 1 << 10)
    open_device(**{"VKRT_MEMORY_LIMIT": "64M"} if request.param == "staged" else {})


def nothing():
    pass


def network(x, gain, weight, bias):
    hidden = F.silu(F.conv2d(x, weight.to(x.device), bias.to(x.device), padding=1))
    hidden += x
    return {"image": hidden * gain, "sums": [hidden.sum(1)]}


@pytest.mark.parametrize("home", ["vk", "cpu"])
def test_replay_on_other_inputs_and_changed_weights(home):
    weights = [seeded(8, 8, 3, 3).to(home), seeded(8).to(home)]

    def inputs(seed):
        return [seeded(2, 8, 6, 5, seed=seed).to("vk"), seeded(5, seed=seed).to("vk")]

    network(*inputs(0), *weights)
    first = inputs(0)
    _, graph = record(lambda: network(*first, *weights), first, [each for each in weights if each.is_cpu])
    for seed in (1, 2):
        weights[1].mul_(2)
        vk_runtime.statistics.take()
        replayed = graph.replay(inputs(seed), nothing)
        counts = vk_runtime.statistics.take()
        assert counts["replayed"] == sum(counts["gpu"].values()) > 0
        torch.testing.assert_close(replayed, network(*inputs(seed), *weights), rtol=0, atol=0)
        expected = network(*(each.cpu().double() for each in (*inputs(seed), *weights)))
        assert_close(replayed["image"], expected["image"])


def test_it_keeps_no_vram_and_a_replay_frees_as_it_goes():
    x, weight = seeded(128, 128).to("vk"), seeded(128, 128, seed=1).to("vk")

    def chain():
        result = x
        for _ in range(100):
            result = F.linear(result, weight).tanh()
        return result

    first, graph = record(chain, [x])
    torch.vk.reset_peak_memory_stats()
    assert graph.replay([x], nothing).equal(first)
    assert torch.vk.max_memory_allocated() < 10 * x.nbytes
    first = weight = None
    torch.vk.synchronize()
    assert torch.vk.memory_allocated() < 2 * x.nbytes
    _other = torch.ones(128, 128, device="vk")  # takes the weight's number
    assert graph.replay([x], nothing) is None


UNREPEATABLE = {
    "reads": lambda x, kept: x * x.sum().item(),
    "uploads": lambda x, kept: x + torch.ones(4).to("vk"),
    "draws": lambda x, kept: x + torch.randn_like(x),
    "writes its input": lambda x, kept: x.add_(1) * 2,
    "writes another": lambda x, kept: kept[0].add_(x) * 2,
    "uploads into another": lambda x, kept: kept[0].copy_(kept[1]) + x,
    "keeps": lambda x, kept: kept.append(x + 1) or x * 2,
    "returns its input": lambda x, kept: x,
    "returns a part": lambda x, kept: (x * 2)[1:],
    "returns one twice": lambda x, kept: [x * 2] * 2,
    "returns a number": lambda x, kept: (x * 2, 3),
}


@pytest.mark.parametrize("function", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_what_cannot_be_repeated_is_not_captured(function):
    x, kept = torch.ones(4, device="vk"), [torch.ones(4, device="vk"), torch.ones(4)]
    result, graph = record(lambda: function(x, kept), [x], kept[1:])
    assert result is not None and graph is None
    assert record(lambda: x * 2, [x])[1]


def test_signature_tells_layouts_and_sharing_apart():
    a, b = torch.ones(2, 4, 4, device="vk"), torch.ones(2, 4, 4, device="vk")
    found = [signature(each) for each in ([a, b], [a, a], [a, b.mT], [a, b.half()], [a, b[0]], [a, b[1]])]
    assert all(found.count(each) == 1 for each in found)
    assert signature([b, a]) == found[0]


def test_a_replay_can_be_stopped_and_survives_no_reset():
    x = torch.ones(4, device="vk")
    _, graph = record(lambda: (x * 2).sum(), [x])

    def cancel():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        graph.replay([x], cancel)
    assert graph.replay([x], nothing).item() == 8
    torch.vk.reset()
    with pytest.raises(vk_runtime.DeviceLost):
        graph.replay([x], nothing)


def test_a_result_keeps_its_memory_where_nothing_may_spill(monkeypatch):
    x = torch.ones(1 << 20, device="vk")
    first, graph = record(lambda: x * 2, [x])
    graph.replay([other := x * 3], nothing)  # leaves memory to reuse
    monkeypatch.setattr(devices.gpu().device.vram.heap, "room", lambda fresh=False: fresh << 30)
    with torch.vk.vram_only():
        second = graph.replay([other.add_(1)], nothing)
    assert first.eq(2).all() and second.eq(8).all()
