"""Each format's decoder, over all its codes, against the format's own library."""

import pytest
import torch

import qlinear_op
import vk_runtime
from qlinear.samples import E4M3, GGUF, KITCHEN, sample


def assert_decodes(actual, expected, name):
    # Only a scale that multiplies in another order, or a rotation's sum, may round differently.
    rtol = 2e-7 * (name == "nvfp4")
    atol = 1e-6 * expected.abs().max().item() if name in ("int8 convrot", "w4a4") else 0
    # GPUs flush fp32's subnormals.
    torch.testing.assert_close(actual.cpu(), expected, rtol=rtol, atol=atol + 2**-126, equal_nan=True)


@pytest.mark.parametrize("name", KITCHEN + GGUF)
def test_every_code_decodes_on_the_device_and_the_cpu(device, name):
    weight, expected = sample(name, 133, 768, non_finite=True)
    assert_decodes(qlinear_op.dequantize(weight), expected, name)
    on_device = qlinear_op.moved(weight, "vk")
    vk_runtime.statistics.take()
    actual = qlinear_op.dequantize(on_device)
    assert vk_runtime.statistics.take()["gpu"]
    assert_decodes(actual, expected, name)


@pytest.mark.parametrize("name", ["e4m3", "mxfp8", "nvfp4"])
def test_a_depth_that_is_no_multiple_of_eight(device, name):
    weight, expected = sample(name, 5, 37)
    assert_decodes(qlinear_op.dequantize(qlinear_op.moved(weight, "vk")), expected, name)


@pytest.mark.parametrize("name", ["e4m3", "int8 convrot", "awq", "nvfp4", "Q6_K", "w4a8 codebook"])
def test_selected_rows_are_the_tables(device, name):
    weight, expected = sample(name, 133, 768)
    indices = torch.tensor([132, 0, 7, 7, 50])
    rows = qlinear_op.select_rows(qlinear_op.moved(weight, "vk"), indices.to("vk"))
    assert_decodes(qlinear_op.dequantize(rows), expected[indices], name)


def test_blocks_at_an_odd_address(device):
    weight, expected = sample("Q4_K", 133, 768)
    shifted = torch.cat([torch.zeros(3, dtype=torch.uint8), weight.data.flatten()]).to("vk")[3:].view(133, -1)
    assert_decodes(qlinear_op.dequantize(weight._replace(data=shifted)), expected, "Q4_K")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("Q4_K", {"format": "Q7_K"}, "no weight format 'Q7_K'"),
        ("Q4_K", {"rows": 9}, r"needs \[9, 144\] as its data, not \[8, 144\]"),
        ("Q4_K", {"depth": 128}, "multiple of 256, not 128"),
        ("e4m3", {"scale": torch.ones(7)}, "as its scale, not \\[7\\]"),
        ("e4m3", {"data": torch.ones(8, 256, dtype=torch.int32)}, "as its data"),
        ("int8", {"rotation": 32}, "unlike 32"),
        ("nvfp4", {"block_scale": torch.ones(16, 16).to(E4M3)}, "2048 bytes as its block_scale"),
        ("mxfp8", {"block_scale": None}, "as its block_scale, not none"),
        ("awq", {"block_zero": torch.ones(2, 8).half()}, "as its block_zero"),
        ("w6a8", {"block_scale": torch.ones(8, 64)}, "as its block_scale, not \\[8, 64\\]"),
        ("w4a8 codebook", {"codebook": torch.ones(8)}, "16 levels in fp32 as its codebook"),
        ("int8", {"codebook": torch.ones(1)}, "nothing as its codebook"),
    ],
)
@pytest.mark.parametrize("place", ["cpu", "vk"])
def test_a_malformed_weight_is_refused(device, place, name, change, message):
    weight = qlinear_op.moved(sample(name, 8, 256)[0]._replace(**change), place)
    with pytest.raises(ValueError, match=message):
        qlinear_op.linear(torch.ones(2, weight.depth).to(place), weight)
