"""Layouts that came after the pinned comfy-kitchen, as the newer one makes and reads them."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch

VERSION = "0.2.45"
PACKED = [
    *({"bits": bits} for bits in (3, 4, 5, 6)),
    {"codebook": False, "group_size": 8},
    {"bits": 6, "group_size": 64, "scale_dtype": torch.float32, "convrot_groupsize": 64},
]
LEFT_TO_THE_LAYOUT = [{"symmetric": False}, {"group_size": 4}]


def compare(folder):
    sys.path.insert(0, str(folder))
    from comfy_kitchen.tensor import QuantizedTensor

    import qlinear_op
    import vk_runtime
    from comfyui_vulkan.lowbit.weights import packed

    torch.manual_seed(0)
    dense, source = torch.randn(40, 512), torch.randn(37, 512)
    for options in PACKED:
        weight = QuantizedTensor.from_float(dense, "AsymW4A8Int8Layout", **options)
        values = weight.dequantize()
        torch.testing.assert_close(qlinear_op.dequantize(packed(weight)), values, rtol=0, atol=5e-6)
        vk_runtime.statistics.take()
        product = qlinear_op.linear(source.to("vk"), packed(weight.t().to("vk"), transpose=True)).cpu()
        assert vk_runtime.statistics.take()["gpu"]["low-bit"]
        torch.testing.assert_close(product, source @ values.T, rtol=0, atol=2e-4)
    for options in LEFT_TO_THE_LAYOUT:
        assert packed(QuantizedTensor.from_float(dense, "AsymW4A8Int8Layout", **options)) is None
    int8 = QuantizedTensor.from_float(dense, "TensorWiseINT8Layout", per_channel=True)
    assert packed(int8) is not None
    assert packed(QuantizedTensor(int8._qdata, "TensorWiseINT8Layout", replace(int8.params, tiled=True))) is None


@pytest.mark.network
def test_w3a8_to_w6a8_stay_packed_and_decode_as_in_their_library(tmp_path):
    install = ["install", "--quiet", "--no-compile", "--no-deps", "--platform", "any", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", "pip", *install, f"comfy-kitchen=={VERSION}"], check=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(compare, tmp_path).result()
