"""Products with packed weights, against a float64 product with the values that each format's library gives."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qlinear_op
import vk_runtime
from qlinear.samples import E4M3, E5M2, GGUF, KITCHEN, all_codes, finite, sample
from qlinear_op import Packed
from runtime.checks import assert_close, seeded

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
EXACT = ("e4m3", "e5m2", "int8", "int8 rows", "nvfp4")
"""Formats whose values reach the multiplier unrounded."""


def run(source, weight, *more):
    operands = [tensor if tensor is None else tensor.to("vk") for tensor in (source, *more)]
    weight = qlinear_op.moved(weight, "vk")
    vk_runtime.statistics.take()
    out = qlinear_op.linear(operands[0], weight, *operands[1:])
    counts = vk_runtime.statistics.take()
    assert counts["gpu"]["low-bit" if weight.data.itemsize == 1 else "linear"] and not counts["cpu"]
    assert out.dtype == source.dtype
    return out


def check(name, rows, dtype, columns=40, depth=512):
    weight, values = sample(name, columns, depth)
    source, bias = seeded(rows, depth, dtype=dtype), seeded(columns, dtype=dtype) / 64
    expected = source.double() @ values.double().T + bias.double()
    # Other formats round the weight, or the rotated input, to the input's dtype once.
    noise = 4e-6 if name in EXACT or dtype == F32 else torch.finfo(dtype).eps / 2
    assert_close(run(source, weight, bias), expected, noise)
    assert_close(qlinear_op.linear(source, weight, bias), expected)


@pytest.mark.parametrize("name", KITCHEN + GGUF)
def test_tiles(tier, name):
    """Between them, the tiers take both 16-bit types through each decoder."""
    check(name, 37, BF16 if tier == "baseline" else F16)


@pytest.mark.parametrize("name", KITCHEN + GGUF)
def test_one_row(device, name):
    check(name, 1, F32)


@pytest.mark.parametrize(("name", "rows"), [("nvfp4", 520), ("w4a4", 520), ("Q4_K", 520), ("e4m3", 2050)])
def test_many_rows_share_one_pass_of_decoding(tier, name, rows):
    with vk_runtime.profile() as profile:
        check(name, rows, F16, depth=256)
    assert any(row.label.startswith("unpack") for row in profile.rows) == (name != "e4m3" or tier == "matrix")


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.int8])
def test_every_byte_reaches_the_multiplier_exactly(tier, dtype):
    data = finite(all_codes(40, 32), dtype)
    out = run(torch.eye(32, dtype=F16), Packed(data, "plain", 40, 32, torch.tensor(1.0)), torch.zeros(40, dtype=F16))
    assert torch.equal(out.cpu(), data.half().T)


def test_a_nan_code_gives_nan(tier):
    weight, _ = sample("e4m3", 40, 512)
    weight.data.view(torch.uint8)[[3, 9], [5, 500]] = torch.tensor([0x7F, 0xFF], dtype=torch.uint8)
    out = run(seeded(37, 512, dtype=F16), weight, torch.zeros(40, dtype=F16))
    assert out.cpu().isnan().all(0).nonzero().flatten().tolist() == [3, 9]


@given(st.sampled_from(["e4m3", "nvfp4"]), st.integers(5, 70), st.integers(1, 17), st.integers(1, 12))
def test_any_size(device, name, rows, columns, depth):
    check(name, rows, F16, columns * 8, depth * 16 + 3)


@pytest.mark.parametrize("scale", [torch.tensor(0.01), seeded(1, 96)], ids=["per tensor", "per stored row"])
def test_transposed_int8(tier, scale):
    stored, source = all_codes(96, 40).view(torch.int8), seeded(37, 96, dtype=F16)
    out = run(source, Packed(stored.T, "plain", 40, 96, scale))
    assert_close(out, source.double() @ (stored.T.double() * scale).T)


def test_a_16_bit_weight_under_fp32_input(device):
    weight, source = seeded(40, 96, dtype=BF16), seeded(2, 19, 96)
    assert_close(run(source, Packed(weight, "plain", 40, 96)), source.double() @ weight.double().T)


@pytest.mark.parametrize(("name", "rows"), [("int8 convrot", 37), ("Q4_K", 1)])
def test_low_rank_side_product(device, name, rows):
    weight, values = sample(name, 40, 512)
    source, down, up = seeded(rows, 512), seeded(8, 512) / 20, seeded(40, 8) / 20
    expected = source.double() @ (values.double() + up.double() @ down.double()).T
    assert_close(run(source, weight, None, down, up), expected)
    assert_close(qlinear_op.linear(source, weight, None, down, up), expected)


def test_a_rotation_does_not_overflow(device):
    weight, values = sample("int8 convrot", 40, 512)
    rows_of_rotation = qlinear_op.dequantize(Packed(torch.eye(512)[:37], "plain", 37, 512, rotation=256))
    source = (rows_of_rotation.sign() * 6e4).half()  # rotated, each row has one element of 960000
    expected = source.double() @ values.double().T
    assert_close(run(source, weight._replace(scale=weight.scale / 8), torch.zeros(40).half()), expected / 8, 2**-11)


def test_the_operator_is_registered_and_differentiable(device):
    weight, values = sample("Q8_0", 40, 512)
    source = seeded(3, 512).to("vk").requires_grad_()
    torch.ops.qlinear.linear(source, None, None, None, *qlinear_op.moved(weight, "vk")).sum().backward()
    assert_close(source.grad, values.double().sum(0).expand(3, -1))
    on_meta = torch.ops.qlinear.linear(source.detach().to("meta"), None, None, None, *qlinear_op.moved(weight, "meta"))
    assert on_meta.shape == (3, 40)


def test_operands_that_do_not_fit_are_refused(device):
    weight = qlinear_op.moved(sample("e4m3", 8, 16)[0], "vk")
    source = torch.ones(2, 16).to("vk")
    with pytest.raises(ValueError, match=r"shape \[..., 16\], not \[2, 8\]"):
        qlinear_op.linear(source[:, :8], weight)
    with pytest.raises(ValueError, match="bias must be 8 floats"):
        qlinear_op.linear(source, weight, source[0])
    with pytest.raises(ValueError, match="down and up"):
        qlinear_op.linear(source, weight, None, source, source)
    with pytest.raises(RuntimeError, match="same device"):
        qlinear_op.linear(source, qlinear_op.moved(weight, "cpu"))
