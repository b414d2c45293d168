"""The engine that multiplies and sums in fp16, and flushes to fp32."""

import pytest
import torch
import torch.nn.functional as F

import qlinear_op
from conftest import fresh_device
from runtime.checks import assert_close, check, seeded
from vk_runtime.backend import devices
from vk_runtime.kernels.gemm.engines import FMA, MANY_USES, PACKED_FP16

F16, BF16 = torch.float16, torch.bfloat16
SIZE = MANY_USES + 5
NOISE = 2e-3  # of the largest result; a partial sum is rounded to fp16 after each of its products


@pytest.fixture(scope="module", autouse=True)
def timed_as_faster():
    with fresh_device(VKRT_TIER="portable", VKRT_INT8="auto"):
        gpu = devices.gpu()
        gpu.speeds = {FMA.name: 1.0, PACKED_FP16.name: 2.0}
        gpu.dropped |= {("int8 dot4", None)}
        yield


@pytest.fixture(autouse=True)
def really_packed(monkeypatch):
    """Each test must launch a kernel of this engine."""
    commands, sources = devices.gpu().device.commands, []
    dispatch = commands.dispatch

    def noting(step, *arguments):
        sources.append(step.shader.source)
        return dispatch(step, *arguments)

    monkeypatch.setattr(commands, "dispatch", noting)
    yield
    assert any("#define PACKED_FP16 1" in source for source in sources)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_linear(dtype):
    source, weight, bias = (seeded(*shape, dtype=dtype) for shape in ((SIZE, 200), (SIZE + 3, 200), (SIZE + 3,)))
    check(F.linear, source, weight, bias, kind="linear", noise=NOISE)


def test_convolution():
    image, weight = seeded(2, 5, 11, 9, dtype=F16), seeded(24, 5, 3, 3, dtype=F16)
    check(F.conv2d, image, weight, padding=1, kind="convolution", noise=NOISE)


def test_low_bit_weights():
    codes, scale = seeded(SIZE, 200, dtype=torch.int8), seeded(SIZE, 1).abs() / 64
    source, weight = seeded(SIZE, 200, dtype=F16), qlinear_op.Packed(codes, "plain", SIZE, 200, scale)
    result = qlinear_op.linear(source.to("vk"), qlinear_op.moved(weight, "vk"))
    assert_close(result, source.double() @ (codes * scale).double().T, NOISE)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3e3, 1 / 3e3, 1e4)])
def test_attention(sizes):
    inputs = [(seeded(1, SIZE, 40, seed=seed) * size).half() for seed, size in enumerate(sizes)]
    check(F.scaled_dot_product_attention, *inputs, kind="attention", noise=2 * NOISE)


def test_the_largest_values_of_one_sign_do_not_overflow_a_partial_sum():
    largest = torch.finfo(BF16).max ** 0.5 / 32
    operand = torch.full((SIZE, 200), 2 - 2**-7, dtype=BF16) * 2.0 ** int(torch.tensor(largest).log2() - 1)
    assert check(F.linear, operand, operand, kind="linear", noise=NOISE).isfinite().all()


def test_products_beyond_fp16_that_cancel_leave_their_sum():
    source, weight = torch.full((SIZE, 200), 6e4, dtype=F16), torch.full((SIZE + 3, 200), 6e4, dtype=F16)
    weight[:, 96:] *= -1
    weight[:, 192:] = 0
    bias = seeded(SIZE + 3, dtype=F16)
    assert check(F.linear, source, weight, bias, kind="linear", noise=NOISE).isfinite().all()


def test_attention_spread_evenly_over_the_largest_values_stays_finite():
    query, value = torch.full((1, SIZE, 40), 6e4, dtype=F16), torch.full((1, SIZE, 40), 6e4, dtype=F16)
    check(F.scaled_dot_product_attention, query, query, value, kind="attention", noise=NOISE)
