"""The kernels for cards that have dot2, with that one instruction emulated where the driver lacks it."""

import pytest
import torch
import torch.nn.functional as F

from conftest import fresh_device
from runtime.checks import check, seeded


@pytest.fixture(scope="module", autouse=True)
def dot2():
    with fresh_device({"fp16_dot": True}, VKRT_TIER="portable"):
        yield


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_linear(dtype):
    size = 1e9 if dtype == torch.bfloat16 else 1
    check(F.linear, seeded(200, 72, dtype=dtype) * size, seeded(196, 72, dtype=dtype), kind="linear")


def test_convolution():
    image, weight = seeded(2, 5, 9, 8, dtype=torch.float16), seeded(12, 5, 3, 3, dtype=torch.float16)
    check(F.conv2d, image, weight, padding=1, kind="convolution")


@pytest.mark.parametrize(("size", "dtype"), [(40, torch.float16), (64, torch.bfloat16)])
def test_attention(size, dtype):
    inputs = [seeded(1, 2, 197, size, dtype=dtype, seed=seed) for seed in range(3)]
    # P passes through fp16, as it does on matrix cores.
    check(F.scaled_dot_product_attention, *inputs, kind="attention", noise=torch.finfo(torch.float16).eps / 2)
