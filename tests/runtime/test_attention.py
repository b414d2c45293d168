"""Attention against the CPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.checks import FLOATS, check, laid_out, layouts, seeded


def attend(tier, query, key, value, mask=None, **options):
    # Matrix units and packed products take the weights in 16 bits, as every flash attention on them does.
    adapter = torch.vk.get_device_properties()
    weights = torch.bfloat16 if query.dtype == torch.bfloat16 and adapter.bf16_matrix else torch.float16
    noise = torch.finfo(weights).eps / 2 if query.itemsize == 2 and (tier == "matrix" or adapter.fp16_dot) else 0
    return check(
        F.scaled_dot_product_attention, query, key, value, mask, **options, kind="attention", noise=noise + 1e-5
    )


def operands(queries, keys, size, dtype=torch.float16, heads=2, key_heads=2, values=None):
    return (
        seeded(2, queries, heads, size, dtype=dtype).transpose(1, 2),
        seeded(2, keys, key_heads, size, dtype=dtype, seed=1).transpose(1, 2),
        seeded(2, keys, key_heads, values or size, dtype=dtype, seed=2).transpose(1, 2),
    )


@pytest.mark.parametrize("size", [32, 40, 64, 80, 128, 160, 256, 512])
def test_head_sizes(tier, size):
    attend(tier, *operands(70, 141, size))


@settings(max_examples=8)
@given(
    queries=st.integers(1, 150),
    keys=st.integers(1, 150),
    size=st.sampled_from([(32, 32), (5, 11), (264, 16)]),
    dtype=st.sampled_from([torch.float16, *FLOATS]),
    layout=layouts,
    masking=st.sampled_from(["causal", "bool", "float"]),
    key_heads=st.sampled_from([1, 2, 4]),
)
def test_masks_and_groups(tier, queries, keys, size, dtype, layout, masking, key_heads):
    query, key, value = (laid_out(x, layout) for x in operands(queries, keys, size[0], dtype, 4, key_heads, size[1]))
    mask = {"causal": None, "bool": seeded(queries, keys) > 0.5, "float": seeded(2, 1, 1, keys, dtype=dtype)}[masking]
    attend(tier, query, key, value, mask, is_causal=mask is None, enable_gqa=True)


@pytest.mark.parametrize("size", [32, 264])
def test_a_query_that_sees_no_key_gives_zeros(tier, size):
    mask = torch.ones(9, 20, dtype=torch.bool).tril(-2)
    assert not attend(tier, *operands(9, 20, size), mask).cpu()[:, :, :2].any()


def test_scores_that_keep_rising_and_pass_fp16(tier):
    query, key, value = operands(20, 300, 32)
    attend(tier, query.abs(), (key.abs() * torch.linspace(0, 8, 300)[:, None]).half(), value)
    attend(tier, query * 3000, key * 3000, value)


def test_bf16_beyond_the_range_of_fp16(tier):
    query, key, value = operands(192, 200, 32, torch.bfloat16, heads=4)
    sizes = torch.tensor([2.0**-30, 2.0**30], dtype=torch.bfloat16).view(2, 1, 1)
    attend(tier, query * sizes.repeat_interleave(2, 0), key / sizes, value * 2.0**40, enable_gqa=True)
