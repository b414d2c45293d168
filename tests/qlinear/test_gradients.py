"""Gradients through packed weights equal those through the same weights unpacked, and no dense weight is kept."""

import pytest
import torch

import qlinear_op
import vk_runtime
from qlinear.samples import sample
from runtime.checks import RELATIVE, seeded

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("name", "dtype"), [("e4m3", torch.bfloat16), ("Q4_K", torch.float32), ("int8 convrot", torch.float32)]
)
def test_gradients_of_the_input_the_bias_and_a_lora(name, dtype):
    weight, values = sample(name, 40, 512)
    given = [seeded(*shape, dtype=dtype) / 4 for shape in ((2, 5, 512), (40,), (8, 512), (40, 8))]
    grad = seeded(2, 5, 40, dtype=dtype, seed=1)
    source, bias, down, up = wide = [each.double().requires_grad_() for each in given]
    expected = torch.autograd.grad(source @ (values.double() + up @ down).T + bias, wide, grad.double())

    source, *others = inputs = [each.to("vk").requires_grad_() for each in given]
    weight, saved = qlinear_op.moved(weight, "vk"), []
    vk_runtime.statistics.take()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()) or each, lambda each: each):
        result = qlinear_op.linear(source, weight, *others)
    for ours, theirs in zip(torch.autograd.grad(result, inputs, grad.to("vk")), expected, strict=True):
        assert (ours.cpu() - theirs).norm() < 2 * RELATIVE[dtype] * theirs.norm()
    assert vk_runtime.statistics.take()["gpu"]["linear"] and max(saved) < values.numel()
