"""PyTorch's own operator samples. CI runs a few of each operator; OPINFO_ALL=1 runs all, on the fallback too.

An operator that has a kernel must run on the GPU, unless DECLINED gives the reason. CI's slice must reach every kernel.
The cases are independent, so `nox -s opinfo -- -n auto` shares them among the cores.
"""

import os
import random
import re
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

import vk_runtime
from conftest import fresh_device
from runtime.checks import on_device, seeded
from vk_runtime.backend import registry

with torch.backends.__allow_nonbracketed_mutation():  # else the import freezes torch.backends for all other tests
    from torch.testing._internal.common_dtype import floating_types
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo.core import OpInfo, SampleInput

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
WIDER_STATISTICS = {"native_layer_norm", "native_group_norm"}  # in fp32
# The CPU objects to some calls that have one plain meaning, such as a norm of nothing. These carry them out.
MORE_LENIENT = {"index_select", "masked_fill", "nn.functional.group_norm", "nn.functional.softshrink"}
# The first are compiled for CUDA, and the device has no sparse tensors.
OPERATORS = [op for op in op_db if not op.name.startswith(("jiterator", "to_sparse"))]
# Other spellings, and compositions in Python, of operators that the slice has anyway.
REDUNDANT = re.compile(
    r"masked\.|special\.|signal\.|linalg\.(?!vector_norm|cross|solve$|inv$)|__r(?!shift)|fft\.i?h|(?!index).*_copy$|"
    r"mvlgamma|nn\.functional\.(linear_cross|multi_head|conv_transpose[13]d)"
)
DIFFERENTIATED = re.compile(
    r"gradient of .*|sigmoid|tanh|softmax|log_softmax|native_batch_norm|unfold|nn\.functional\.("
    r"conv.*|(layer|group|rms)_norm|interpolate|pad|(adaptive_)?avg_pool[23]d|max_pool2d|embedding|scaled_dot.*|"
    r"(mse|l1|huber|smooth_l1|nll)_loss|binary_cross_entropy|.*elu|silu|mish|glu|softplus|hard(tanh|sigmoid|swish)|logsigmoid)"
)
ONE_GRADIENT = {"native_batch_norm", "nn.functional.nll_loss", "nn.functional.binary_cross_entropy"}
DECLINED = [
    r"complex",
    r"(softmax|grid_sampler_.d|convolution|norm|attention|linear|_fft_.2.|scatter_add_): no .* torch\.float64",
    r"(addmm|baddbmm|convolution): no kernel for torch\.u?int",
    r"round_?\.decimals|conj_physical_:|kthvalue: invalid|unique_consecutive: not a run",
]
"""By a pattern for what the statistics count: calls that the kernels leave to the CPU."""


def besides(name, function, *shape):
    """An operator that PyTorch's samples lack, or that too few of them reach."""

    def samples(op, device, dtype, requires_grad, **_):
        yield SampleInput(seeded(*shape, dtype=dtype))

    return OpInfo(name, op=function, dtypes=floating_types(), sample_inputs_func=samples, inplace_variant=None)


def shifts(x):
    x = (x * 99).int()
    return x << 2, x >> 1, x.clone().__ilshift__(1), x.clone().__irshift__(2)


def resized(x):
    return sum(functional.interpolate(x, (3, 9), mode=mode, antialias=True) for mode in ("bilinear", "bicubic"))


def reflected(x):
    return functional.pad(functional.pad(x, (1, 2, 0, 1), "reflect"), (1, 0, 2, 1, 1, 1), "reflect")


def rebound(x):
    if not x.is_cpu:
        torch.ops.aten.record_stream(x, torch.Stream())
    return x.clone().set_(), torch.randperm(5, device=x.device)


def unscaled(x):
    x, found, scale = x.clone(), *(torch.full([1], value, dtype=torch.float32, device=x.device) for value in (0, 4))
    torch._amp_foreach_non_finite_check_and_unscale_([x], found, scale)
    return x, torch._amp_update_scale_(scale, found.int(), found, 2.0, 0.5, 1)


def adam_steps(x):
    x, step = x.clone(), torch.ones((), dtype=torch.float32, device=x.device)
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-3}
    for function in (torch._fused_adam_, torch._fused_adamw_):
        function([x], [x + 1], [x * 2], [x * x], [], [step], **settings, amsgrad=False, maximize=False)
    return x


OPERATORS += [
    besides("loss scaling", unscaled, 5),
    besides("adam", adam_steps, 5),
    besides("shifts", shifts, 7),
    besides("rebound", rebound, 3),
    besides("fold", lambda x: functional.fold(x, (4, 5), 2), 8, 12),
    besides("unique values", lambda x: x.round().unique(return_inverse=True, return_counts=True), 20),
    besides("weight_norm", lambda x: torch._weight_norm(x, x[:, :1].abs(), 0), 3, 4),
    besides(
        "old convolution", lambda x: torch._convolution(x, x, None, [1], [1], [1], False, [0], 1, *[False] * 4), 2, 2, 3
    ),
    besides("gradient of antialiasing", resized, 1, 2, 7, 5),
    besides("gradient of nearest-exact", lambda x: functional.interpolate(x, 8, mode="nearest-exact"), 1, 2, 5),
    besides("gradient of nearest-exact 2d", lambda x: functional.interpolate(x, 4, mode="nearest-exact"), 1, 2, 5, 3),
    besides("gradient of nearest 3d", lambda x: functional.interpolate(x, 4), 1, 2, 3, 5, 2),
    besides("gradient of replication", lambda x: functional.pad(x, (1, 0, 2, 1, 1, 1), "replicate"), 2, 3, 4, 4),
    besides("gradient of reflection", reflected, 2, 3, 4, 4),
]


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


def assert_same(actual, expected, tolerance, least=1e-6):
    """The tolerance is relative to the answer's typical size, which counts as `least` where it is only noise."""
    assert actual.shape == expected.shape
    if not (actual.is_floating_point() or actual.is_complex()):
        return torch.testing.assert_close(actual, expected.to(actual.dtype))
    wide = torch.complex128 if actual.is_complex() else torch.float64
    tolerance = max(tolerance, TOLERANCES.get(actual.dtype, 0))
    actual, expected = actual.to(wide), expected.to(actual.dtype).to(wide)
    sizes = expected[expected.isfinite()].abs()
    typical = max(sizes.mean().item() if sizes.numel() else 0, least)
    return torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def compare(op, function, sample, dtype, least):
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
            assert_same(ours.cpu(), theirs, TOLERANCES[dtype], least)
        except AssertionError as mismatch:
            # The CPU rounds some intermediates that kernels keep, so being right in double precision also passes.
            try:
                assert_same(ours.cpu(), call(function, sample, widened)[place], TOLERANCES[dtype], least)
            except (AssertionError, RuntimeError):
                raise mismatch from None


def with_gradients(function, most=None):
    """Returns the gradients of its first `most` floating-point arguments, for a seeded one of its first result."""

    def differentiated(*args, **kwargs):
        leaves = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        inputs = [each for each in leaves if each.is_floating_point() and each.numel()][:most]
        for each in inputs:
            each.requires_grad_()
        result = tree_leaves(function(*args, **kwargs))[0]
        weights = seeded(*result.shape, dtype=torch.bfloat16).to(result)
        return torch.autograd.grad(result, inputs, weights, allow_unused=True)

    return differentiated


def gradient_terms(op):
    """How large the terms are that cancel in a gradient. Attention's samples reach 9, and saturate its softmax."""
    return 10 if "attention" in op.name else 0.1


def cases():
    """In the slice, each operator has fp32 if it can, and one in eight has another dtype as well."""
    for op in OPERATORS:
        dtypes, choose = (
            [each for each in TOLERANCES if each in op.supported_dtypes("cpu")],
            random.Random(op.full_name),
        )
        if not EVERYTHING:
            others = choose.sample(dtypes[1:], 1) if dtypes[1:] and choose.random() < 1 / 8 else []
            dtypes = [] if REDUNDANT.match(op.name) else dtypes[:1] + others
        for dtype in dtypes:
            yield pytest.param(op, dtype, id=f"{op.full_name}-{str(dtype).removeprefix('torch.')}")


def some(samples, seed):
    samples = list(samples)
    return samples if EVERYTHING else random.Random(seed).sample(samples, min(len(samples), 2))


@pytest.fixture(scope="module", autouse=True)
def lenient_device():
    with fresh_device(VKRT_STRICT="0"):
        yield


_reached, _finished = set(), set()


@contextmanager
def noting_operators():
    """Gives the names of those that the dispatcher hands to an implementation of ours."""
    names = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "kernel" and frame.f_globals is vars(registry):
            names.add(family(frame.f_locals["operator"]))

    sys.setprofile(note)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield names
    finally:
        sys.setprofile(None)


def family(operator):
    """Overloads, and in-place forms, share a planner."""
    return operator.overloadpacket.__name__.strip("_")


@pytest.mark.parametrize(("op", "dtype"), list(cases()))
def test_samples(op, dtype):
    torch.manual_seed(0)
    with_kernels = {operator.name() for operator in registry.OPERATORS}
    for sample in some(op.sample_inputs("cpu", dtype), op.full_name):
        on_cuda = "cuda" in str(sample.kwargs.get("device"))  # offered where the machine has CUDA
        if on_cuda or not all(map(is_dense, tree_leaves((sample.input, sample.args, sample.kwargs)))):
            continue
        forms = {"out of place": op.op, "in place": None if sample.broadcasts_input else op.inplace_variant}
        if dtype == torch.float32 and DIFFERENTIATED.fullmatch(op.name) and not sample.kwargs.get("sparse"):
            forms["gradients"] = with_gradients(op.op, 1 if op.name in ONE_GRADIENT else None)
        for form, function in [pair for pair in forms.items() if pair[1]]:
            vk_runtime.statistics.take()
            try:
                with noting_operators() as names:
                    compare(op, function, sample, dtype, gradient_terms(op) if form == "gradients" else 1e-6)
                on_cpu = vk_runtime.statistics.take()["cpu"]
                declined = [entry for entry in on_cpu if entry.partition(": ")[0] in with_kernels]
                assert EVERYTHING or all(any(re.search(known, entry) for known in DECLINED) for entry in declined), (
                    declined
                )
            except Exception as error:
                error.add_note(f"{form}: {sample.summary()}")
                raise
            _reached.update(() if declined else names)
    torch.vk.synchronize()
    _finished.add((op.full_name, dtype))


def test_the_samples_reach_every_operator_that_has_a_kernel():
    for case in cases() if not EVERYTHING else ():
        if (case.values[0].full_name, case.values[1]) not in _finished:  # it was deselected, or went to another process
            test_samples(*case.values)
    missed = sorted(set(map(family, registry.OPERATORS)) - _reached)
    assert EVERYTHING or not missed, " ".join(missed)


def test_a_small_answer_is_not_taken_for_zero():
    with pytest.raises(AssertionError):
        assert_same(torch.zeros(4, dtype=torch.bfloat16), torch.full((4,), 0.015), TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize(
    "op", [op for op in OPERATORS if op.error_inputs_func and op.name not in MORE_LENIENT], ids=lambda op: op.full_name
)
def test_invalid_samples_raise(op):
    for invalid in some(op.error_inputs("cpu"), op.full_name):
        sample = invalid.sample_input
        if op.name == "linalg.eig" and sample.input.itemsize == 2:
            continue  # the fallback computes in fp32 what the CPU lacks in 16 bits
        try:
            call(op.op, sample, copied)
        except Exception as error:
            with pytest.raises((RuntimeError, ValueError, IndexError, type(error))):
                call(op.op, sample, moved)
                torch.vk.synchronize()
                pytest.fail(f"{invalid.error_regex}: {sample.summary()}")
