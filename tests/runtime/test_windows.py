"""Image operators: interpolation, padding, pooling, patches, grid sampling and batch norm."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from runtime.checks import check, laid_out, seeded

pytestmark = pytest.mark.usefixtures("plain_tier")


@st.composite
def images(draw, rank=2):
    shape = [draw(st.sampled_from([1, 2])), draw(st.sampled_from([3, 8]))]
    image = seeded(*shape, *(draw(st.integers(4, 19)) for _ in range(rank)))
    image = image.to(draw(st.sampled_from([torch.float32, torch.float16])))
    if draw(st.booleans()):
        return image.movedim(1, -1).contiguous().movedim(-1, 1)
    return laid_out(image, draw(st.sampled_from(["contiguous", "gapped"])))


MODES = [("bilinear", False), ("bilinear", True), ("bicubic", False), ("bicubic", True), ("area", False)]


@given(
    image=images(),
    mode=st.sampled_from(MODES),
    size=st.tuples(st.integers(2, 40), st.integers(2, 40)),
    aligned=st.booleans(),
)
def test_interpolation(image, mode, size, aligned):
    options = {} if mode[0] == "area" else {"antialias": mode[1], "align_corners": aligned}
    # As on the CPU, the coordinates are worked out in fp32.
    result = check(functional.interpolate, image, size, mode=mode[0], kind="indexing", noise=1e-5, **options)
    assert result.stride() == functional.interpolate(image.float(), size, mode=mode[0], **options).stride()


@pytest.mark.parametrize(
    ("rank", "mode"), [(1, "linear"), (3, "trilinear"), (1, "nearest"), (2, "nearest-exact"), (3, "nearest")]
)
@pytest.mark.parametrize("factor", [2, 0.6, 1.7])
def test_scale_factors(rank, mode, factor):
    check(functional.interpolate, seeded(2, 4, *[7, 9, 6][:rank]), scale_factor=factor, mode=mode)


def test_a_long_line_takes_the_weights_of_the_cpu():
    line = seeded(1, 2, 50_000)
    actual = functional.interpolate(line.to("vk"), 70_001, mode="linear").cpu()
    torch.testing.assert_close(actual, functional.interpolate(line, 70_001, mode="linear"))


@given(data=st.data(), rank=st.integers(1, 3), mode=st.sampled_from(["reflect", "replicate"]))
def test_padding(data, rank, mode):
    margins = [data.draw(st.integers(-1, 3)) for _ in range(2 * rank)]
    check(functional.pad, data.draw(images(rank)), margins, mode=mode)


@given(
    image=images(),
    kernel=st.integers(2, 4),
    stride=st.integers(1, 3),
    pad=st.integers(0, 1),
    ceil=st.booleans(),
    flag=st.booleans(),
)
def test_pooling(image, kernel, stride, pad, ceil, flag):
    check(functional.avg_pool2d, image, kernel, stride, pad, ceil, flag, kind="indexing")
    ties = image.round()
    check(functional.max_pool2d, ties, (kernel, 2), stride, pad, (1, 2), ceil, return_indices=flag, kind="indexing")


def test_pooling_in_other_ranks():
    def results(x):
        adaptive = *functional.adaptive_max_pool3d(x, (2, 3, 4), True), functional.adaptive_avg_pool3d(x, (3, 9, 2))
        return *adaptive, functional.max_pool1d(x[0, 0], 3), functional.avg_pool3d(x, 2, divisor_override=3)

    volume = seeded(1, 3, 5, 6, 7)
    volume[0, 0, 1, 2, 3] = math.nan
    check(results, volume, kind="indexing")


@pytest.mark.parametrize(
    ("kernel", "dilation", "padding", "stride"), [(3, 1, 1, 1), (4, 1, 0, 3), ((2, 3), 2, 1, (2, 3))]
)
def test_patches(kernel, dilation, padding, stride):
    def there_and_back(x):
        patches = functional.unfold(x, kernel, dilation, padding, stride)
        return patches, functional.fold(patches, x.shape[2:], kernel, dilation, padding, stride)

    check(there_and_back, seeded(2, 3, 10, 11))


def test_pixel_shuffle():
    image = seeded(2, 8, 6, 9).contiguous(memory_format=torch.channels_last)
    check(lambda x: (functional.pixel_shuffle(x, 2), functional.pixel_unshuffle(x, 3)), image, kind="copy")


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("rank", "mode"), [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear")])
def test_grid_sample(rank, mode, padding):
    image = seeded(2, *[5, 7, 6][:rank], 4).movedim(-1, 1)
    for aligned in (False, True):
        check(functional.grid_sample, image, seeded(2, *[6] * rank, rank), mode, padding, aligned, kind="indexing")


@pytest.mark.parametrize("training", [False, True])
def test_batch_and_instance_norm(training):
    def results(x, mean, var, weight, bias):
        normalised = functional.batch_norm(x, mean, var, weight, bias, training)
        return normalised, mean, var, functional.instance_norm(x, weight=weight, bias=bias)

    check(results, seeded(2, 5, 6, 7), seeded(5), seeded(5).abs(), seeded(5, seed=1), seeded(5, seed=2))
