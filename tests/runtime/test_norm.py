"""Norms and softmax against the CPU."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.checks import FLOATS, check, laid_out, layouts, seeded

dtypes = st.sampled_from(FLOATS)
lengths = st.sampled_from([1, 7, 64, 320, 1001, 3072, 9000])


@settings(max_examples=12)
@given(rows=st.sampled_from([0, 1, 37]), length=lengths, dtype=dtypes, layout=layouts, affine=st.booleans())
def test_layer_and_rms_norm(plain_tier, rows, length, dtype, layout, affine):
    source = laid_out(seeded(rows, length, dtype=dtype) + 3, layout)
    weight, bias = (seeded(length, dtype=dtype, seed=n) if affine else None for n in (1, 2))
    check(F.layer_norm, source, [length], weight, bias, kind="norm")
    check(F.rms_norm, source, [length], weight, 1e-6, kind="norm")


@settings(max_examples=12)
@given(length=lengths, dim=st.integers(-3, 2), dtype=dtypes, layout=layouts, log=st.booleans())
def test_softmax(plain_tier, length, dim, dtype, layout, log):
    source = laid_out((seeded(2, 3, length, dtype=dtype) * 4).movedim(-1, dim), layout)
    check(torch.log_softmax if log else torch.softmax, source, dim, kind="norm")


@settings(max_examples=12)
@given(
    groups=st.sampled_from([1, 3, 32]),
    per_group=st.sampled_from([2, 4, 10]),
    spatial=st.sampled_from([(3,), (9, 14), (40, 33), (3, 5, 4)]),
    dtype=dtypes,
    layout=layouts,
    affine=st.booleans(),
)
def test_group_norm(plain_tier, groups, per_group, spatial, dtype, layout, affine):
    source = laid_out(seeded(2, groups * per_group, *spatial, dtype=dtype) + 2, layout)
    weight, bias = (seeded(groups * per_group, dtype=dtype, seed=n) if affine else None for n in (1, 2))
    check(F.group_norm, source, groups, weight, bias, kind="norm")


def test_a_large_mean_does_not_cancel_the_variance(plain_tier):
    source = (seeded(1, 8, 40, 40) * 64 + 40000).half()
    check(F.group_norm, source, 2, kind="norm", noise=4e-5)  # fp32 holds the mean to 4e-5 of the largest result
    check(F.layer_norm, source, [40], kind="norm", noise=4e-5)
