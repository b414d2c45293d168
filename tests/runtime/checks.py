"""Compares the device with PyTorch on the CPU in double precision."""

import math

import pytest
import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

import vk_runtime

FLOATS = [torch.float32, torch.float16, torch.bfloat16]

# Half a unit in the last place for storing the result, and a little for fp32 arithmetic on the way.
RELATIVE = {
    torch.float64: 1e-12,
    torch.float32: 4e-6,
    torch.complex128: 1e-12,
    torch.complex64: 4e-6,
    torch.float16: 2**-11 + 4e-6,
    torch.bfloat16: 2**-8 + 4e-6,
}
layouts = st.sampled_from(["contiguous", "permuted", "gapped", "shifted"])
with_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


def seeded(*shape, dtype=torch.float32, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed + math.prod(shape)), dtype=torch.float64)
    return values.to(dtype) if dtype.is_floating_point else (values * 20).long().to(dtype)


def laid_out(tensor, layout):
    """The same values with other strides, or at an offset that is not aligned."""
    if layout == "permuted":
        order = list(range(tensor.dim()))[::-1]
        return tensor.permute(order).contiguous().permute(order)
    if layout == "gapped":
        larger = torch.ones([size + 3 for size in tensor.shape], dtype=tensor.dtype)
        return larger[tuple(slice(1, 1 + size) for size in tensor.shape)].copy_(tensor)
    if layout == "shifted":
        return torch.ones(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape).copy_(tensor)
    return tensor


def on_device(tensor):
    """With the same strides and offset, which Tensor.to would tidy."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return whole.to("vk").as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _widened(tensor):
    wider = torch.float64 if tensor.is_floating_point() else torch.complex128 if tensor.is_complex() else tensor.dtype
    return tensor.to(wider, copy=True)


def assert_close(actual, expected, noise=4e-6):
    """Each element is right to its dtype's rounding, give or take `noise` times the size of the largest."""
    assert actual.shape == expected.shape
    actual = actual.cpu()
    if actual.dtype not in RELATIVE:
        torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)
        return
    finite = expected[expected.isfinite()].abs()
    scale = finite.max().item() if finite.numel() else 0.0
    limits = torch.finfo(actual.dtype)
    slack = min(noise, 1e-12) * scale if limits.bits == 64 else noise * scale + limits.tiny * limits.eps
    torch.testing.assert_close(
        actual.to(expected.dtype), expected, rtol=RELATIVE[actual.dtype], atol=slack, equal_nan=True
    )


def check(function, *args, kind=None, noise=4e-6, **kwargs):
    """Calls a function on both sides. The GPU must have run a kernel (of `kind`, if given), and the CPU none."""
    expected = function(*tree_map_only(torch.Tensor, _widened, args), **tree_map_only(torch.Tensor, _widened, kwargs))
    device_args, device_kwargs = tree_map_only(torch.Tensor, on_device, (args, kwargs))
    vk_runtime.statistics.take()
    actual = function(*device_args, **device_kwargs)
    counts = vk_runtime.statistics.take()
    assert not counts["cpu"]
    if any(result.numel() for result in tree_leaves(actual)):
        assert kind in counts["gpu"] if kind else counts["gpu"], counts
    for result, reference in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert result.device.type == "vk"
        assert_close(result, reference, noise)
    return actual
