"""Long work can be stopped, by a poll or by the end of the process, and no live tensor is harmed."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import qlinear_op
import vk_runtime
from runtime.checks import seeded
from vk_runtime.backend import devices


class Cancelled(BaseException):
    pass


def cancel():
    raise Cancelled


@pytest.fixture(params=["", "256M"], ids=["shared memory", "staged"])
def dispatches(request, open_device, monkeypatch):
    """Of a GPU so slow that each workgroup is a dispatch and a submission of its own."""
    open_device(reports={"compute_units": 1}, VKRT_TIER="portable", VKRT_MEMORY_LIMIT=request.param)
    commands, kinds = devices.gpu().device.commands, []
    dispatch, commands.seconds_per_cost = commands.dispatch, 1.0
    monkeypatch.setattr(commands, "_update_cost_model", lambda batch: None)
    monkeypatch.setattr(commands, "dispatch", lambda step, *rest: kinds.append(step.kind) or dispatch(step, *rest))
    return kinds


def test_an_interrupted_kernel_is_dropped_but_a_live_tensor_is_finished(dispatches):
    x, weight = seeded(1, 32, 64, 16).to("vk"), torch.ones(8).to("vk")
    torch.vk.synchronize()

    def job():
        attended = functional.scaled_dot_product_attention(x, x, x)
        weight.mul_(3)
        return attended.sum().item()

    with vk_runtime.interruptible(cancel), pytest.raises(Cancelled):
        job()
    assert weight.tolist() == [3] * 8
    assert 0 < dispatches.count("attention") <= 2 and "reduction" not in dispatches
    job()
    assert dispatches.count("attention") > 32


def test_an_interrupted_change_in_place_happens_once(dispatches):
    x = torch.ones(1 << 14).to("vk")
    torch.vk.synchronize()
    with vk_runtime.interruptible(cancel), pytest.raises(Cancelled):
        x.add_(1).cpu()
    assert len(dispatches) <= 2
    assert x.cpu().eq(2).all() and len(dispatches) > 8


def test_the_process_ends_quietly_under_a_busy_daemon_thread():
    program = """
import threading, torch, vk_runtime
x, begun = torch.ones(1, 8, 1 << 16, 64, device="vk"), threading.Event()
def work():
    with vk_runtime.interruptible(begun.set):
        torch.nn.functional.scaled_dot_product_attention(x, x, x).cpu()
threading.Thread(target=work, daemon=True).start()
begun.wait()
"""
    environment = os.environ | {"VKRT_TIER": "portable"}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, timeout=300)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_an_input_whose_quantisation_was_dropped_is_quantised_again(open_device, monkeypatch):
    open_device(VKRT_INT8="always")
    x, weight = seeded(256, 256).half().to("vk"), seeded(256, 256, seed=1).half().to("vk")
    packed, busy = qlinear_op.Packed(weight, "plain", 256, 256), torch.ones(1 << 14).to("vk")
    expected = qlinear_op.linear(x.clone(), packed).cpu()
    (x * 0).sum().item()
    with monkeypatch.context() as patch, vk_runtime.interruptible(cancel), pytest.raises(Cancelled):
        patch.setattr(devices.gpu().device.commands, "seconds_per_cost", 1.0)
        busy.add_(1)
        qlinear_op.linear(x, packed).cpu()
    vk_runtime.statistics.take()
    assert qlinear_op.linear(x, packed).cpu().equal(expected)
    assert any("int8" in kind for kind in vk_runtime.statistics.take()["gpu"])
