"""Linear layers, matrix products and convolutions against the CPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import vk_runtime
from runtime.checks import FLOATS, assert_close, check, laid_out, layouts, seeded
from vk_runtime.kernels.gemm import winograd

dtypes = st.sampled_from([torch.float16, *FLOATS])
sizes = st.sampled_from([0, 1, 3, 4, 8, 17, 40, 64, 130])


@settings(max_examples=14)
@given(rows=sizes, columns=sizes, depth=sizes, dtype=dtypes, layout=layouts, bias=st.booleans())
@example(rows=200, columns=264, depth=72, dtype=torch.float16, layout="contiguous", bias=True)
@example(rows=9, columns=16, depth=4104, dtype=torch.float16, layout="contiguous", bias=True)
@example(rows=1, columns=70, depth=2048, dtype=torch.bfloat16, layout="contiguous", bias=True)
def test_linear(tier, rows, columns, depth, dtype, layout, bias):
    source, weight = (
        laid_out(seeded(size, depth, dtype=dtype, seed=n), layout) for n, size in enumerate((rows, columns))
    )
    check(F.linear, source, weight, seeded(columns, dtype=dtype) if bias else None, kind="linear" if depth else None)


@settings(max_examples=6)
@given(batch=st.integers(1, 3), rows=sizes, columns=sizes, depth=sizes.filter(bool), dtype=dtypes, layout=layouts)
def test_batched(tier, batch, rows, columns, depth, dtype, layout):
    left = laid_out(seeded(batch, rows, depth, dtype=dtype), layout)
    right = laid_out(seeded(batch, depth, columns, dtype=dtype, seed=1), layout)
    check(torch.baddbmm, seeded(columns, dtype=dtype), left, right, beta=0.5, alpha=-2, kind="linear")


def test_sums_that_pass_fp16_on_the_way_are_kept(tier):
    source = torch.full((8, 64), 200.0, dtype=torch.float16)
    weight = torch.cat([source[:, :32], -source[:, :31], source[:, :1] / 200], 1)
    assert check(F.linear, source, weight, kind="linear").cpu().isfinite().all()


@st.composite
def convolutions(draw):
    axes = draw(st.integers(1, 3))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(axes))

    groups, transposed = draw(st.integers(1, 2)), draw(st.booleans())
    inputs, outputs = draw(st.sampled_from([1, 3, 8, 16])), draw(st.sampled_from([1, 5, 8]))
    taps, dtype = each(1, 3), draw(dtypes)
    image = laid_out(seeded(draw(st.integers(1, 2)), groups * inputs, *each(5, 9), dtype=dtype), draw(layouts))
    weight = seeded(*((groups * inputs, outputs) if transposed else (groups * outputs, inputs)), *taps, dtype=dtype)
    stride = each(1, 3)
    extra = tuple(draw(st.integers(0, step - 1)) * transposed for step in stride)
    bias = seeded(groups * outputs, dtype=dtype)
    return image, weight, bias, stride, each(0, 2), each(1, 2), transposed, extra, groups


@settings(max_examples=12)
@given(convolutions())
def test_convolution(tier, arguments):
    check(torch.convolution, *arguments, kind="convolution")


@pytest.mark.parametrize("taps", [1, 3])
def test_convolution_as_models_use_it(tier, taps):
    image, weight = seeded(2, 32, 13, 18, dtype=torch.float16), seeded(48, 32, taps, taps, dtype=torch.float16)
    result = check(F.conv2d, image, weight, seeded(48, dtype=torch.float16), padding=taps // 2, kind="convolution")
    assert result.is_contiguous()


def launched(function, *args, **kwargs):
    """Checks a call, and returns the labels of its kernels."""
    with vk_runtime.profile() as profile:
        check(function, *args, **kwargs)
    return " ".join(row.label for row in profile.rows)


@pytest.mark.parametrize(
    ("shape", "taps", "padding", "scratch"),
    [((2, 128, 31, 38), (), 1, 1 << 27), ((1, 64, 5, 30, 34), (3,), (1, 0, 2), 1)],
    ids=["image", "video in bands"],
)
def test_winograd(tier, monkeypatch, shape, taps, padding, scratch):
    monkeypatch.setattr(winograd, "_MOST_SCRATCH", scratch)
    monkeypatch.setattr(winograd, "_MARGIN", 0.0)
    dtype = torch.bfloat16 if taps else torch.float16
    image, weight = seeded(*shape, dtype=dtype), seeded(136, shape[1], *taps, 3, 3, dtype=dtype)

    def convolve(image, weight, bias):
        return (F.conv3d if taps else F.conv2d)(image, weight, bias, padding=padding).relu_()

    assert "Winograd" in launched(convolve, image, weight, seeded(136, dtype=dtype))


def test_bf16_passes_through_fp16_hardware_unharmed(tier):
    def spread(*shape):
        return (seeded(*shape) * torch.logspace(-12, 12, shape[0]).view(-1, *[1] * (len(shape) - 1))).bfloat16()

    adapter = torch.vk.get_device_properties()
    rescales = not adapter.bf16_matrix and (tier == "matrix" or adapter.fp16_dot)
    for function, source, weight in [
        (F.linear, spread(200, 64), spread(192, 64)),
        (F.conv1d, spread(2, 8, 130), spread(64, 8, 3)),
    ]:
        assert ("reduce" in launched(function, source, weight)) == rescales
        # Small rows and filters must be right as well, and not only beside the largest.
        size = function(source.double().abs(), weight.double().abs())
        error = function(source.to("vk"), weight.to("vk")).cpu() - function(source.double(), weight.double())
        assert (error.abs() <= size * 2**-8).all()


def test_a_long_epilogue(tier):
    def gated(source, weight, scale, side, gate, residual):
        return residual + gate * F.gelu(F.linear(source, weight) * scale + side)

    shapes = [(70, 64), (72, 64), (72,), (70, 72), (72,), (70, 72)]
    inputs = [seeded(*shape, dtype=torch.float16, seed=seed) for seed, shape in enumerate(shapes)]
    inputs[2:] = [tensor.float() for tensor in inputs[2:]]
    on_device = [tensor.to("vk") for tensor in inputs]
    with vk_runtime.profile() as profile:
        result = gated(*on_device)
    assert [row.kind for row in profile.rows] == ["linear"]
    product = F.linear(*on_device[:2]).cpu()
    assert_close(product, F.linear(inputs[0].double(), inputs[1].double()))
    assert_close(result, inputs[5] + inputs[4] * F.gelu(product.double() * inputs[2] + inputs[3]))
