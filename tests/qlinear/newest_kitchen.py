"""The comparison with a comfy-kitchen other than the pinned one, which needs a process of its own."""

import sys
from dataclasses import replace

import torch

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
