"""bf16 inputs on cards whose fast engine takes only fp16."""

import pytest
import torch

from conftest import fresh_device
from qlinear.samples import sample
from qlinear.test_linear import EXACT, run
from qlinear_op import Packed
from runtime.checks import assert_close, seeded


@pytest.fixture(scope="module", autouse=True)
def dot2():
    with fresh_device({"fp16_dot": True}, VKRT_TIER="portable"):
        yield


@pytest.mark.parametrize("name", ["e4m3", "int8 convrot", "Q4_K", "mxfp8", "bf16"])
def test_values_beyond_fp16s_range(name):
    if name == "bf16":
        values = seeded(200, 256, dtype=torch.bfloat16) * 1e-9
        weight = Packed(values, "plain", 200, 256)
    else:
        weight, values = sample(name, 200, 256)
    if name == "mxfp8":
        weight, values = weight._replace(block_scale=weight.block_scale.view(torch.uint8) + 30), values * 2**30
    source = seeded(2, 98, 256, dtype=torch.bfloat16) * 1e9
    noise = 4e-6 if name in (*EXACT, "mxfp8", "bf16") else 2**-8 if weight.rotation else 2**-11
    assert_close(run(source, weight), source.double() @ values.double().T, noise)
