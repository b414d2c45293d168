"""PyTorch's own operator samples, on the kernels and the fallback. OPINFO_ALL=1 runs all, and CI a seeded slice.

The cases are independent, so `nox -s opinfo -- -n auto` shares them among the cores.
"""

import os
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import vk_runtime
from conftest import fresh_device
from runtime.checks import on_device

with torch.backends.__allow_nonbracketed_mutation():  # else the import freezes torch.backends for all other tests
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.filterwarnings("ignore")

EVERYTHING = os.environ.get("OPINFO_ALL") == "1"
TOLERANCES = {
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
    torch.float64: 1e-11,
    torch.complex64: 2e-5,
    torch.complex128: 1e-11,
    **dict.fromkeys([torch.int64, torch.int32, torch.uint8, torch.bool], 2e-5),
}
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
TIES_ARE_FREE = {"topk", "kthvalue", "median"}
WIDER_STATISTICS = {"native_layer_norm"}  # in fp32, as on CUDA
# The CPU objects to some calls that have one plain meaning, such as a norm of nothing. These carry them out.
MORE_LENIENT = {"index_select", "masked_fill", "nn.functional.group_norm", "nn.functional.softshrink"}
# The first are compiled for CUDA, and the device has no sparse tensors.
OPERATORS = [op for op in op_db if not op.name.startswith(("jiterator", "to_sparse"))]


def is_dense(value):
    return not isinstance(value, torch.Tensor) or value.layout == torch.strided


def moved(value):
    if isinstance(value, torch.Tensor):
        if value.is_conj():
            return moved(value.conj()).conj()
        return on_device(value.detach())
    return "vk" if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def copied(value):
    """With its strides and the rest of its storage, as operators may write to it or look beyond it."""
    if not isinstance(value, torch.Tensor) or value.is_conj():
        return value
    return value.new_empty(0).set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())


def widened(value):
    is_narrow = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.double() if is_narrow else copied(value)


def call(function, sample, convert):
    first, args, kwargs = tree_map(convert, (sample.input, sample.args, sample.kwargs))
    # Some samples keep an argument on the CPU because every device wants it there.
    if function is torch.tensor_split:
        args = sample.args
    if function in (torch.sort, torch.argsort):  # else the order of ties is free
        args, kwargs = (), dict(zip(("dim", "descending"), args, strict=False)) | kwargs | {"stable": True}
    torch.manual_seed(0)
    return tree_leaves(function(first, *args, **kwargs))


def assert_same(actual, expected, tolerance):
    assert actual.shape == expected.shape
    if not (actual.is_floating_point() or actual.is_complex()):
        return torch.testing.assert_close(actual, expected.to(actual.dtype))
    wide = torch.complex128 if actual.is_complex() else torch.float64
    tolerance = max(tolerance, TOLERANCES.get(actual.dtype, 0))
    actual, expected = actual.to(wide), expected.to(actual.dtype).to(wide)
    sizes = expected[expected.isfinite()].abs()
    typical = max(sizes.mean().item(), 1) if sizes.numel() else 1
    return torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def compare(op, function, sample, dtype):
    try:
        expected = call(function, sample, copied)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return  # not a valid call, which happens with the in-place forms
    actual = call(function, sample, moved)
    assert len(actual) == len(expected)
    if op.name == "cov" and getattr(sample.kwargs.get("aweights"), "dtype", None) == torch.float32:
        dtype = max(dtype, torch.float32, key=TOLERANCES.get)  # in which those weights are summed
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs)
            continue
        if place and op.name in WIDER_STATISTICS:
            ours = ours.to(theirs.dtype)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if op.name in UNINITIALISED or (place and op.name in TIES_ARE_FREE):
            continue
        try:
            assert_same(ours.cpu(), theirs, TOLERANCES[dtype])
        except AssertionError as mismatch:
            # The CPU rounds some intermediates that kernels keep, so being right in double precision also passes.
            try:
                assert_same(ours.cpu(), call(function, sample, widened)[place], TOLERANCES[dtype])
            except (AssertionError, RuntimeError):
                raise mismatch from None


def cases():
    for op in OPERATORS:
        dtypes = [dtype for dtype in TOLERANCES if dtype in op.supported_dtypes("cpu")]
        for dtype in dtypes:
            if EVERYTHING or random.Random(f"{op.full_name} {dtype}").random() < 0.04:
                yield pytest.param(op, dtype, id=f"{op.full_name}-{str(dtype).removeprefix('torch.')}")


def some(samples, seed):
    samples = list(samples)
    return samples if EVERYTHING else random.Random(seed).sample(samples, min(len(samples), 4))


@pytest.fixture(scope="module", autouse=True)
def lenient_device():
    with fresh_device(VKRT_STRICT="0"):
        yield


def test_samples_reach_the_kernels_and_the_fallback():
    vk_runtime.statistics.take()
    for op in OPERATORS:
        if op.full_name in ("sin", "digamma"):
            test_samples(op, torch.float32)
    counts = vk_runtime.statistics.take()
    assert "elementwise" in counts["gpu"] and all("digamma" in entry for entry in counts["cpu"]) and counts["cpu"]


@pytest.mark.parametrize(("op", "dtype"), list(cases()))
def test_samples(op, dtype):
    torch.manual_seed(0)
    for sample in some(op.sample_inputs("cpu", dtype), op.full_name):
        on_cuda = "cuda" in str(sample.kwargs.get("device"))  # offered where the machine has CUDA
        if not on_cuda and all(map(is_dense, tree_leaves((sample.input, sample.args, sample.kwargs)))):
            for function in filter(None, (op.op, None if sample.broadcasts_input else op.inplace_variant)):
                try:
                    compare(op, function, sample, dtype)
                except Exception as error:
                    error.add_note(f"{'out of' if function is op.op else 'in'} place: {sample.summary()}")
                    raise
    torch.vk.synchronize()


@pytest.mark.parametrize(
    "op", [op for op in OPERATORS if op.error_inputs_func and op.name not in MORE_LENIENT], ids=lambda op: op.full_name
)
def test_invalid_samples_raise(op):
    for invalid in some(op.error_inputs("cpu"), op.full_name):
        sample = invalid.sample_input
        try:
            call(op.op, sample, copied)
        except Exception as error:
            with pytest.raises((RuntimeError, ValueError, IndexError, type(error))):
                call(op.op, sample, moved)
                torch.vk.synchronize()
                pytest.fail(f"{invalid.error_regex}: {sample.summary()}")
