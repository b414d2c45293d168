"""Decoders as a card runs them that converts integers by way of fp16."""

import torch

import qlinear_op
import vk_runtime
from qlinear.samples import sample


def test_codes_of_every_width_give_the_same_values(open_device):
    open_device(reports={"slow_integer_conversion": True})
    for name in ("Q4_K", "Q6_K", "Q8_0"):
        weight, expected = sample(name, 133, 768, non_finite=True)
        actual = qlinear_op.dequantize(qlinear_op.moved(weight, "vk")).cpu()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert vk_runtime.statistics.take()["gpu"]["low-bit"] == 3
