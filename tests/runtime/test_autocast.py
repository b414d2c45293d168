"""Autocast, against the dtypes that PyTorch documents for CUDA's, and the operators that it registers there."""

import re

import pytest
import torch
from torch.nn import functional

from runtime.checks import seeded

pytestmark = pytest.mark.usefixtures("device")

CALLS = {
    "linear": lambda narrow, wide: functional.linear(wide, narrow),
    "einsum": lambda narrow, wide: torch.einsum("ij,jk", wide, narrow),
    "conv_transpose2d": lambda narrow, wide: functional.conv_transpose2d(wide[None, None], wide[None, None]),
    "add": lambda narrow, wide: narrow + narrow,
    "mean": lambda narrow, wide: narrow.mean(),
    "pow": lambda narrow, wide: narrow**2,
    "sum": lambda narrow, wide: narrow.sum(1),
    "sum in a given dtype": lambda narrow, wide: (narrow / 64).sum(dtype=torch.float16),
    "sum of integers": lambda narrow, wide: narrow.int().sum(),
    "softmax": lambda narrow, wide: narrow.softmax(-1),
    "norm": lambda narrow, wide: narrow.norm(dim=1),
    "layer_norm": lambda narrow, wide: functional.layer_norm(narrow, [8], wide[0]),
    "interpolate": lambda narrow, wide: functional.interpolate(narrow[None, None], scale_factor=2),
    "narrow addcmul": lambda narrow, wide: torch.addcmul(narrow, narrow / 64, narrow / 64),
    "mixed dot": lambda narrow, wide: torch.dot(narrow[0], wide[0]),
    "float64": lambda narrow, wide: wide.double().exp(),
}
NARROW = ("linear", "einsum", "conv_transpose2d", "add", "mean", "sum in a given dtype", "narrow addcmul")
OTHER_DTYPES = {"sum of integers": torch.int64, "float64": torch.float64}


@pytest.mark.parametrize("name", CALLS)
def test_a_result_has_cudas_dtype_and_does_not_overflow(name):
    call, narrow, wide = CALLS[name], (seeded(8, 8).abs() * 3000).half(), seeded(8, 8, seed=1) / 8
    with torch.autocast("vk"):
        result = call(narrow.to("vk"), wide.to("vk")).cpu()
    assert result.dtype == OTHER_DTYPES.get(name, torch.float16 if name in NARROW else torch.float32)
    expected = call(narrow.double(), wide.double()).double()
    torch.testing.assert_close(result.double(), expected, rtol=2e-3, atol=2e-3 * expected.abs().max().item())


def test_every_operator_that_cuda_casts_is_cast():
    def cast_on(key):
        names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
        return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}

    missing = cast_on("AutocastCUDA") - cast_on("AutocastPrivateUse1")
    only_for_cuda = ("cudnn_", "_thnn_", "_cudnn_", "miopen_", "_scaled_dot_product_flash", "_convolution.deprecated")
    assert len(cast_on("AutocastCUDA")) > 100
    for_named_tensors = re.compile("[Dd]imname|names_")
    assert [name for name in missing if not name.startswith(only_for_cuda) and not for_named_tensors.search(name)] == []
