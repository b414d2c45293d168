"""Scaled bf16 and Winograd serve only large problems. Here they are made to take small and awkward ones."""

import pytest
import torch
import torch.nn.functional as F

import vk_runtime
from conftest import fresh_device
from runtime.checks import check, seeded
from vk_runtime.kernels.gemm import engines, winograd

attend = F.scaled_dot_product_attention


@pytest.fixture(scope="module", autouse=True)
def fp16_matrix_cores():
    with pytest.MonkeyPatch.context() as patch, fresh_device({"bf16_matrix": False}):
        patch.setattr(engines, "MANY_USES", 2)
        patch.setattr(winograd, "_MARGIN", 0.0)
        yield


def check_by_way_of(label, function, *args, **kwargs):
    with vk_runtime.profile() as profile:
        check(function, *args, **kwargs)
    assert any(row.label.startswith(label) for row in profile.rows)


def normal(*shapes, dtype=torch.bfloat16, size=1.0):
    return [seeded(*shape, dtype=dtype, seed=seed) * size for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("function", "shapes", "options"),
    [
        (torch.baddbmm, [(24,), (3, 10, 16), (3, 16, 24)], {"beta": 0.5}),
        (torch.mm, [(10, 13), (13, 9)], {}),
        (F.conv2d, [(2, 16, 5, 6), (8, 8, 2, 2), (8,)], {"groups": 2}),
        (F.conv_transpose2d, [(2, 8, 5, 6), (8, 3, 2, 2), (6,)], {"stride": 2, "groups": 2}),
    ],
)
def test_scaled_gemms(function, shapes, options):
    check_by_way_of("reduce", function, *normal(*shapes, size=2.0**20), **options)


def test_rows_of_zeros_inf_or_nan_leave_the_others_alone():
    source, weight = normal((2, 5, 16), (24, 16), size=2.0**20)
    source[0, 1], source[0, 2, 3], source[1, 0, 0] = 0, torch.inf, torch.nan
    check_by_way_of("reduce", F.linear, source, weight)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(3, 9, 11), (1, 12, 11), (1, 12, 5)], {}),
        ([(2, 3, 2, 9, 16), (2, 3, 2, 12, 16), (2, 3, 2, 12, 16)], {"is_causal": True}),
        ([(2, 4, 9, 16), (1, 2, 12, 16), (1, 2, 12, 16), (9, 12)], {"enable_gqa": True}),
    ],
)
def test_scaled_attention(shapes, options):
    check_by_way_of("reduce", attend, *normal(*shapes), noise=torch.finfo(torch.float16).eps / 2, **options)


@pytest.mark.parametrize(
    ("function", "shapes", "options"),
    [
        (F.conv2d, [(1, 8, 1, 1), (8, 8, 3, 3)], {"padding": 1}),
        (F.conv2d, [(3, 8, 3, 7), (16, 8, 3, 3)], {"padding": (0, 3)}),
        (F.conv3d, [(2, 8, 7, 5, 5), (8, 8, 2, 3, 3)], {"stride": (2, 1, 1), "dilation": (2, 1, 1), "padding": 2}),
        (lambda x, weight: F.conv3d(x[:, 8:], weight[:, :, -1:]), [(1, 16, 1, 6, 5), (8, 8, 3, 3, 3)], {}),
    ],
)
def test_winograd(function, shapes, options):
    check_by_way_of("Winograd", function, *normal(*shapes, dtype=torch.float16), **options)
