"""The queue: running ahead, barriers, watchdogs, and failures."""

import pytest
import torch
from torch.nn import functional

import vk_runtime
from runtime.checks import check, seeded
from vk_runtime.backend import devices
from vk_runtime.driver import commands as commands_module
from vk_runtime.driver.api import vk
from vk_runtime.driver.compiler import compiler


def spy(monkeypatch, owner, name, note=lambda *arguments: arguments):
    notes, original = [], getattr(owner, name)

    def noting(*arguments):
        notes.append(note(*arguments))
        return original(*arguments)

    monkeypatch.setattr(owner, name, noting)
    return notes


def test_python_runs_ahead_until_it_reads(open_device, monkeypatch):
    open_device()
    x = torch.ones(8).to("vk")
    (x + x).cpu()
    waits = spy(monkeypatch, vk, "vkWaitSemaphores")
    results = [x + x for _ in range(100)]
    assert not waits
    assert results[-1].tolist() == [2] * 8


def test_barriers_stand_only_at_hazards(open_device, monkeypatch):
    open_device()
    x, *others = (torch.ones(8).to("vk") for _ in range(4))
    kept = [x + x]
    torch.vk.synchronize()
    device = devices.gpu().device
    device.queue.fusing = False
    barriers = spy(monkeypatch, device.commands, "barrier")

    def barriers_for(work):
        barriers.clear()
        kept.append(work())
        torch.vk.synchronize()
        return len(barriers)

    assert barriers_for(lambda: [x + other for other in others]) == 0
    assert barriers_for(lambda: (x.add_(others[0]), x + x)) == 1, "a read after a write"
    assert barriers_for(lambda: (x + x, x.add_(others[0]))) == 1, "a write after a read"


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (functional.linear, [(2048, 32), (32, 32)]),
        (functional.conv2d, [(1, 8, 48, 48), (8, 8, 3, 3)]),
        (functional.scaled_dot_product_attention, [(1, 16, 160, 32)] * 3),
    ],
    ids=["gemm", "convolution", "attention"],
)
def test_a_long_kernel_is_split_for_the_watchdog(open_device, monkeypatch, function, shapes):
    open_device(reports={"compute_units": 1}, VKRT_TIER="portable", VKRT_MEMORY_LIMIT="256M")
    commands, inputs = devices.gpu().device.commands, [seeded(*shape) for shape in shapes]
    steps = spy(monkeypatch, commands, "dispatch", lambda step, *_: step)
    whole = check(function, *inputs, noise=2e-5).cpu()
    inputs = [tensor.to("vk") for tensor in inputs]
    torch.vk.synchronize()

    # A GPU on which the longest of them takes half a second.
    monkeypatch.setattr(commands, "_update_cost_model", lambda batch: None)
    commands.seconds_per_cost = pace = 0.5 / max(step.cost for step in steps)
    seconds = spy(monkeypatch, vk, "vkQueueSubmit", lambda *_: commands._batch.cost - commands._batch.launches * 1e7)
    split = function(*inputs)
    torch.vk.synchronize()
    assert len(seconds) >= 5 and max(seconds) * pace <= 0.2
    assert split.cpu().equal(whole)


def test_the_cost_model_is_measured(open_device, monkeypatch):
    open_device()
    commands = devices.gpu().device.commands
    commands.seconds_per_cost = guess = 1e-16
    monkeypatch.setattr(commands_module, "_LONGEST_BATCH", 1e-9)
    torch.ones(1 << 20, device="vk").cpu()
    assert commands.seconds_per_cost > 10 * guess


def test_outstanding_work_is_bounded_so_that_cancel_is_prompt(open_device, monkeypatch):
    open_device()
    device, x = devices.gpu().device, torch.ones(8).to("vk")
    (x + x).cpu()
    device.commands.seconds_per_cost = 0.02 / 1e7  # a launch takes 20 ms
    monkeypatch.setattr(device.commands, "_update_cost_model", lambda batch: None)
    finished = [0]  # the GPU finishes nothing until the host waits for it
    wait = vk.vkWaitSemaphores

    def waiting(*arguments):
        finished[0] = device.commands.timeline._value[0]
        return wait(*arguments)

    monkeypatch.setattr(vk, "vkWaitSemaphores", waiting)
    monkeypatch.setattr(vk, "vkGetSemaphoreCounterValue", lambda *_: max(finished[0], device.commands.finished))
    launches = spy(monkeypatch, vk, "vkQueueSubmit", lambda *_: sum(b.launches for b in device.commands._running))
    results = [x + x for _ in range(200)]
    assert results[-1].tolist() == [2] * 8
    assert 5 < max(launches) <= 0.5 / 0.02


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("vkQueueSubmit", vk_runtime.DeviceLost),
        ("vkQueueSubmit", vk_runtime.OutOfHostMemory),
        ("vkWaitSemaphores", vk_runtime.DeviceLost),
    ],
)
@pytest.mark.parametrize("limit", ["", "256M"], ids=["as it is", "staged"])
def test_a_lost_device_takes_its_tensors_and_a_fresh_one_works(open_device, monkeypatch, call, error, limit):
    def lose(*arguments):
        raise error("injected")

    open_device(VKRT_MEMORY_LIMIT=limit)
    weight = torch.ones(8).to("vk")
    torch.vk.synchronize()
    with monkeypatch.context() as patch:
        patch.setattr(vk, call, lose)
        result = weight + weight
        with pytest.raises(vk_runtime.DeviceLost):
            result.cpu()
    uses = weight.cpu, result.cpu, lambda: (weight + weight).cpu(), lambda: weight.copy_(torch.ones(8))
    for use in (*uses, torch.vk.synchronize):
        with pytest.raises(vk_runtime.DeviceLost):
            use()
    torch.vk.empty_cache()
    vk_runtime.statistics.take()

    torch.vk.reset()
    fresh = torch.ones(8).to("vk")
    for use in (*uses, lambda: fresh + weight, lambda: fresh.copy_(weight)):
        with pytest.raises(vk_runtime.DeviceLost):
            use()
    assert (fresh + fresh).tolist() == [2] * 8


def test_a_kernel_that_does_not_compile_is_named_and_nobody_reads_its_result(open_device, monkeypatch):
    open_device()
    x, compile_source = torch.ones(8).to("vk"), compiler().compile
    torch.vk.synchronize()
    monkeypatch.setattr(compiler(), "compile", lambda source: compile_source(source.replace("void main", "not GLSL")))
    result = x + x
    with pytest.raises(vk_runtime.VulkanError, match="did not compile") as caught:
        torch.vk.synchronize()
    assert caught.value.kind == "elementwise"
    with pytest.raises(vk_runtime.VulkanError, match="did not compile"):
        result.cpu()
    assert x.tolist() == [1] * 8
