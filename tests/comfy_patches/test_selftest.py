"""Self-tests and the choice of device, on a driver that is made to miscompute."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F

import vk_runtime
from comfyui_vulkan import selection, selftest, trials
from comfyui_vulkan.selftest import Verdict
from comfyui_vulkan.trials import Kind, Trial
from vk_runtime import calibration
from vk_runtime.backend import devices

SHAPES = [(64, 64), (64, 64)]


@pytest.fixture
def driver(open_device, monkeypatch, tmp_path):
    """Makes `linear` the only kind. Its result passes through `driver.effect` while the GPU computes it."""

    class Driver:
        runs = 0

        def effect(self, result):
            return result

    def linear(x, weight):
        result = F.linear(x, weight)
        if x.device.type != "vk":
            return result
        state.runs += 1
        return state.effect(result)

    state = Driver()
    monkeypatch.setattr(calibration, "calibrate", lambda index: {})
    trial = Trial("square", linear, SHAPES, trials.FP16)
    for module in (selftest, selection):
        monkeypatch.setattr(module, "KINDS", {"linear": Kind([trial], trial, uses_engines=True)})
    open_device(VKRT_STRICT="0", VKRT_VALIDATE="0", VKRT_CACHE=str(tmp_path))
    return state


def pose_as(monkeypatch, **facts):
    adapter = dataclasses.replace(torch.vk.get_device_properties(), **facts)
    monkeypatch.setattr(selection, "open_adapters", lambda: [adapter])


def where_linear_runs():
    x = torch.ones(64, 64, dtype=torch.float16, device="vk")
    vk_runtime.statistics.take()
    assert F.linear(x, x).cpu().eq(64).all()
    if vk_runtime.statistics.take()["cpu"]:
        return "cpu"
    return calibration.engine_for("linear", torch.float16)


def spoil(result):
    result[5, 7] += 1
    return result


def lose_device(result):
    raise vk_runtime.DeviceLost("injected")


@pytest.mark.parametrize("kind", trials.KINDS.values(), ids=trials.KINDS)
def test_variants_can_tell_right_from_wrong(kind):
    """A software driver is spared them, so only a real GPU would show that one is malformed."""
    for trial in kind.variants:
        for dtype in trial.dtypes:
            expected = trial.function(*(tensor.float() for tensor in trial.inputs(dtype)))
            assert expected.to(dtype).isfinite().all()
            assert expected.std() > 2 * selftest.TOLERANCE[torch.int8 if kind.int8 else dtype] * expected.abs().max()


def test_sound_driver_keeps_everything(driver):
    [gpu] = selection.select("force").gpus
    assert gpu.verdicts == {"linear": Verdict()}
    assert where_linear_runs() == "fp16 matrix cores"


def crash(result):
    raise KeyError


@pytest.mark.parametrize("fault", [spoil, lose_device, crash])
def test_failing_matrix_kernel_drops_to_portable(driver, fault):
    driver.effect = lambda result: result if devices.gpu().dropped else fault(result)
    [gpu] = selection.select("force").gpus
    assert "linear: FAILED on fp16 matrix cores (square in float16" in gpu.summary()[-1]
    assert where_linear_runs() == "fp32 FMA"


def test_each_failing_engine_gives_way_to_the_next(driver, open_device):
    open_device(reports={"fp16_dot": True}, VKRT_VALIDATE="0")
    for failing, left in ((["fp16 matrix cores"], "fp16 dot2"), (["fp16 matrix cores", "fp16 dot2"], "fp32 FMA")):
        torch.vk.reset()
        driver.effect = lambda x, failing=failing: (
            spoil(x) if calibration.engine_for("linear", x.dtype) in failing else x
        )
        [gpu] = selection.select("force").gpus
        assert (list(gpu.verdicts["linear"].dropped), where_linear_runs()) == (failing, left)


def test_failing_int8_engines_leave_the_exact_kernels(driver, monkeypatch):
    monkeypatch.setattr(selftest, "KINDS", {"int8 linear": dataclasses.replace(selftest.KINDS["linear"], int8=True)})
    monkeypatch.setenv("VKRT_INT8", "always")
    driver.effect = torch.neg
    verdict = selftest.examine(0, fresh=True, timed=False).verdicts["int8 linear"]
    assert (list(verdict.dropped), verdict.fault) == (["int8 matrix cores", "int8 dot4"], None)
    assert where_linear_runs() == "fp16 matrix cores"


def test_failing_portable_kernel_drops_to_the_cpu(driver):
    driver.effect = spoil
    [gpu] = selection.select("force").gpus
    assert "FAILED, runs on the CPU (square in float16: 1 of 4096 values are wrong)" in gpu.summary()[-1]
    assert where_linear_runs() == "cpu"


def test_results_are_remembered_and_enforced(driver, tmp_path):
    driver.effect = spoil
    first = selftest.examine(0, fresh=False, timed=True)
    torch.vk.reset()
    driver.runs = 0
    assert selftest.examine(0, fresh=False, timed=True) == first
    assert (driver.runs, where_linear_runs()) == (0, "cpu")

    torch.vk.reset()
    driver.effect = lambda result: result
    [entry] = (tmp_path / "self-tests").iterdir()
    entry.write_bytes(entry.read_bytes()[:-3])
    assert selftest.examine(0, fresh=False, timed=True).verdicts["linear"].fault is None


def test_force_and_another_tier_test_again(driver, monkeypatch):
    selftest.examine(0, fresh=False, timed=True)
    driver.runs = 0
    selection.select("force")
    assert driver.runs

    driver.runs = 0
    monkeypatch.setenv("VKRT_TIER", "portable")
    torch.vk.reset()
    selftest.examine(0, fresh=False, timed=True)
    assert driver.runs


@pytest.mark.parametrize(("gpu_seconds", "chosen"), [(0.5, True), (2.0, False)])
def test_auto_takes_only_a_faster_gpu(driver, monkeypatch, gpu_seconds, chosen):
    pose_as(monkeypatch, kind="integrated")
    monkeypatch.setattr(selftest, "_seconds", lambda call, wait: gpu_seconds if wait else 1.0)
    found = selection.select("auto")
    assert bool(found.gpus) == chosen
    assert chosen or "has 0.50x the CPU's speed" in found.why_cpu


def test_idle_gpu_is_timed_at_its_full_clock(driver, monkeypatch):
    adapter = dataclasses.replace(torch.vk.get_device_properties(), kind="integrated")
    monkeypatch.setattr(torch.vk, "get_device_properties", lambda device: adapter)
    monkeypatch.setattr(selftest, "WARM_UP_SECONDS", 0.2)
    speeds = itertools.chain([3.0], itertools.repeat(0.5))
    monkeypatch.setattr(selftest, "_seconds", lambda call, wait: next(speeds) if wait else 1.0)
    assert selection.select("auto").gpus


@pytest.mark.parametrize(("facts", "reason"), [({"driver": "dzn", "kind": "discrete"}, "dzn"), ({}, "software driver")])
def test_auto_never_takes(driver, monkeypatch, facts, reason):
    pose_as(monkeypatch, **facts)
    found = selection.select("auto")
    assert not found.gpus
    assert reason in found.why_cpu
    assert selection.select("force").gpus


@pytest.mark.parametrize("mode", ["auto", "force"])
def test_unknown_device_stops_start_up(driver, monkeypatch, mode):
    monkeypatch.setenv("PYTORCH_VULKAN_DEVICE", "Voodoo")
    torch.vk.reset()
    with pytest.raises(SystemExit, match=r"'Voodoo'.*llvmpipe"):
        selection.select(mode)
