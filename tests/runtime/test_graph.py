"""A captured graph gives, on other inputs, the very bits that its function would; or else there is none."""

import threading

import pytest
import torch
import torch.nn.functional as F

import vk_runtime
from runtime.checks import assert_close, seeded
from vk_runtime.backend import devices
from vk_runtime.backend.recording import record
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
    "returns what it never wrote": lambda x, kept: (x * 2, torch.empty_like(x)),
    "returns a tensor on the CPU": lambda x, kept: (x * 2, torch.ones(4)),
}


@pytest.mark.parametrize("function", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_what_cannot_be_repeated_is_not_captured(function):
    x, kept = torch.ones(4, device="vk"), [torch.ones(4, device="vk"), torch.ones(4)]
    result, graph = record(lambda: function(x, kept), [x], kept[1:])
    assert result is not None and graph is None
    assert record(lambda: x * 2, [x])[1]


def test_signature_tells_layouts_and_sharing_apart():
    a, b = torch.ones(2, 4, 4, device="vk"), torch.ones(2, 4, 4, device="vk")
    found = [
        vk_runtime.Graph.signature(each) for each in ([a, b], [a, a], [a, b.mT], [a, b.half()], [a, b[0]], [a, b[1]])
    ]
    assert all(found.count(each) == 1 for each in found)
    assert vk_runtime.Graph.signature([b, a]) == found[0]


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


def test_views_repeats_and_plain_data_are_returned_as_they_were():
    def function(x):
        image = F.conv2d(x, x[:, :, :1, :1])
        return {"part": image[1:, :, 1:], "twice": [image, image], "bits": image.view(torch.int32), "other": (None, 3)}

    first, second = (seeded(8, 8, 4, 4, seed=seed).to("vk") * 1 for seed in (0, 1))
    _, graph = vk_runtime.capture(lambda: function(first), [first])
    replayed = graph.replay([second], nothing)
    torch.testing.assert_close(replayed, function(second), rtol=0, atol=0)
    assert replayed["twice"][0] is replayed["twice"][1]
    replayed["part"].zero_()
    assert not replayed["twice"][0][1:, :, 1:].any()


def test_what_the_host_computes_is_a_constant_and_a_weight_is_not():
    x, weight = torch.ones(4, device="vk"), torch.ones(4)

    def function():
        table = torch.arange(4.0)
        return x * table.to("vk") + table.neg_().to("vk") * 10 + weight.to("vk")

    _, graph = vk_runtime.capture(function, [x])
    weight.fill_(100)
    assert graph.replay([x * 2], nothing).tolist() == [100, 92, 84, 76]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "reads a result"),
        (lambda x: x + torch.randn(4).to("vk"), "random"),
        (lambda x: x + torch.empty_like(x).normal_(generator=torch.Generator()), "random"),
        (lambda x: x + torch.ones(1 << 20).to("vk")[:4], "large tensors on the CPU"),
        (
            lambda x: F.conv1d(image := x.view(1, 2, 2), torch.ones(8, 2, 1, device="vk")) + image.add_(1).sum(),
            "writes",
        ),
    ],
)
def test_the_obstacle_is_named(function, reason):
    x = torch.ones(4, device="vk")
    assert reason in vk_runtime.capture(lambda: function(x), [x])[1]


def test_another_thread_is_left_out():
    x, counter, seen = torch.ones(4, device="vk"), torch.zeros(4, device="vk"), []

    def function():
        doubled = x * 2
        (thread := threading.Thread(target=lambda: seen.append((counter.add_(1) * 2, counter.cpu())))).start()
        thread.join()
        return doubled + 1

    _, graph = vk_runtime.capture(function, [x])
    assert graph.replay([x * 3], nothing).eq(7).all() and counter.eq(1).all()
