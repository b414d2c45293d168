"""Packed weights on the int8 engines, and which of them get there."""

import pytest
import torch

import qlinear_op
import vk_runtime
from qlinear.samples import GGUF, KITCHEN, sample
from runtime.checks import seeded


def multiplied(source, weight, *more, **options):
    operands = [tensor.to("vk") for tensor in (source, *more)]
    weight = qlinear_op.moved(weight, "vk")
    vk_runtime.statistics.take()
    out = qlinear_op.linear(operands[0], weight, *operands[1:], **options)
    counts = vk_runtime.statistics.take()
    assert not counts["cpu"]
    return out.cpu(), counts["gpu"]


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def test_every_format(open_device):
    open_device(VKRT_INT8="always")
    source, bias = seeded(2, 17, 512, dtype=torch.float16), seeded(40, dtype=torch.float16) / 64
    for name in KITCHEN + GGUF:
        weight, values = sample(name, 40, 512)
        result, launches = multiplied(source, weight, bias)
        assert launches["int8 linear"] == 1, name
        # Each operand that is quantised adds 0.8%.
        assert error(result, source.double() @ values.double().T + bias) < (0.009 if weight.rotation else 0.013), name


@pytest.mark.parametrize(("name", "more"), [("int8 convrot", {}), ("w4a4", {"low-bit": 1}), ("w6a8", {"low-bit": 1})])
def test_rotated_codes_are_multiplied_as_they_are(open_device, name, more):
    open_device(VKRT_TIER="portable", VKRT_INT8="always")
    weight, source = sample(name, 40, 512)[0]._replace(rotation=256), seeded(33, 512, dtype=torch.bfloat16)
    result, launches = multiplied(source, weight)
    assert launches == {"quantize": 1, "int8 linear": 1, **more}
    assert error(result, source.double() @ qlinear_op.dequantize(weight).double().T) < 0.009


def test_a_lora_is_added_unquantised(open_device):
    open_device(VKRT_INT8="always")
    weight, _ = sample("Q4_K", 40, 256)
    source, down, up = (seeded(*shape, dtype=torch.float16) for shape in ((33, 256), (8, 256), (40, 8)))
    bias = torch.zeros(40, dtype=torch.float16)
    (plain, _), (adapted, launches) = multiplied(source, weight, bias), multiplied(source, weight, bias, down, up)
    assert launches["int8 linear"] == 1
    assert error(adapted - plain.double(), source.double() @ down.double().T @ up.double().T) < 1e-3


@pytest.mark.parametrize(
    ("setting", "in_int8"), [("auto", {"e4m3", "int8 convrot", "Q6_K"}), ("off", set()), ("", set())]
)
def test_which_weights(open_device, setting, in_int8):
    open_device(VKRT_TIER="portable", VKRT_INT8=setting)
    source = seeded(256, 512, dtype=torch.float16)
    weights = {name: sample(name, 256, 512)[0] for name in ("e4m3", "int8 convrot", "Q6_K", "Q8_0")}
    weights["fp16"] = qlinear_op.Packed(source, "plain", 256, 512)
    for name, weight in weights.items():
        (result, launches), (exact, exact_launches) = multiplied(source, weight), multiplied(source, weight, exact=True)
        assert "int8 linear" not in exact_launches
        assert ("int8 linear" in launches) == (name in in_int8) == (not result.equal(exact))
