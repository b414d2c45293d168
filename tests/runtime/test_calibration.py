"""Engines are checked and timed on the device, and the fastest that is sound and allowed is used."""

import pytest
import torch
import torch.nn.functional as F

import vk_runtime
from vk_runtime import calibration
from vk_runtime.backend import devices
from vk_runtime.calibration import Rating
from vk_runtime.driver.compiler import Compiler
from vk_runtime.kernels.core.plan import Plan
from vk_runtime.kernels.gemm import engines

COARSE = "int8, fp8 and six bits or fewer"
CARD = {"kind": "discrete", "compute_units": 60}


def test_a_miscompiled_engine_is_dropped_and_the_others_are_timed(open_device, monkeypatch, tmp_path):
    compile_rightly = Compiler.compile
    wrong = lambda compiler, source: compile_rightly(compiler, source.replace("sum + dotPacked", "sum - dotPacked"))  # noqa: E731
    monkeypatch.setattr(Compiler, "compile", wrong)
    open_device(VKRT_TIER="portable", VKRT_INT8="always", VKRT_CACHE=str(tmp_path))
    ratings = calibration.calibrate()
    assert ratings.pop("int8 dot4") == Rating(fault="it gave a wrong result")
    assert list(ratings) == ["fp32 FMA", "packed fp16"]
    assert all(rating.speed > 0 and not rating.fault for rating in ratings.values())

    calibration.apply(calibration.calibrate())
    x = torch.ones(32, 64, dtype=torch.float16, device="vk")
    vk_runtime.statistics.take()
    assert F.linear(x, x).cpu().eq(64).all()
    assert vk_runtime.statistics.take()["gpu"] == {"linear": 1}


@pytest.mark.parametrize(
    ("speeds", "setting", "expected"),
    [
        ({"packed fp16": 1.7, "fp16 dot2": 1.9, "int8 dot4": 3.7}, "", ["fp16 dot2", "int8 dot4"]),
        ({"packed fp16": 1.7, "fp16 dot2": 0.5, "int8 dot4": 3.7}, "auto", ["packed fp16", "int8 dot4"]),
        ({"packed fp16": 1.1, "fp16 dot2": 0.5, "int8 dot4": 0.8}, "auto", ["fp32 FMA", "fp32 FMA"]),
        ({"packed fp16": 1.1, "fp16 dot2": 0.5, "int8 dot4": 0.8}, "Always ", ["int8 dot4", "int8 dot4"]),
        ({"packed fp16": 1.7, "fp16 dot2": 0.5, "int8 dot4": 3.7}, "off", ["fp32 FMA", "fp32 FMA"]),
    ],
)
def test_timings_and_the_setting_choose(open_device, speeds, setting, expected):
    open_device(reports=CARD | {"fp16_dot": True}, VKRT_TIER="portable", VKRT_INT8=setting)
    calibration.apply({name: Rating(speed * 1e13) for name, speed in (speeds | {"fp32 FMA": 1}).items()})
    chosen = calibration.engines_by_weight()
    assert [chosen["fp32"], chosen["bf16 and Q8_0"], chosen[COARSE]] == ["fp32 FMA", *expected]


def test_the_runtime_alone_is_exact(open_device):
    open_device(reports=CARD, VKRT_TIER="portable", VKRT_INT8="")
    assert set(calibration.engines_by_weight().values()) == {"fp32 FMA"}


def test_an_unknown_setting_is_refused(open_device):
    open_device(VKRT_INT8="1")
    with pytest.raises(vk_runtime.VulkanUnavailable, match="VKRT_INT8 is '1'; it must be one of auto, always, off"):
        calibration.apply({})


@pytest.mark.parametrize(("size", "expected"), [(256, engines.FMA), (2048, engines.PACKED_FP16)])
def test_packed_fp16_takes_only_what_repays_its_scaling(open_device, size, expected):
    open_device(reports=CARD, VKRT_TIER="portable")
    calibration.apply({"fp32 FMA": Rating(1e13), "packed fp16": Rating(1.6e13)})
    assert engines.choose(Plan(devices.gpu()), torch.float16, "linear", size, 2 * size**3) is expected
