"""Gathers, scatters, masks, and the operators that only move elements."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from runtime.checks import check, laid_out, layouts, seeded

pytestmark = pytest.mark.usefixtures("plain_tier")

shapes = st.lists(st.sampled_from([1, 3, 8, 13]), min_size=3, max_size=3)
dtypes = st.sampled_from([torch.float32, torch.float16, torch.uint8, torch.int64])


def indices(size, *shape):
    return seeded(*shape, dtype=torch.int64) % size


@given(shape=shapes, layout=layouts, dtype=dtypes, dim=st.integers(0, 2))
def test_gathers(shape, layout, dtype, dim):
    source = laid_out(seeded(*shape, dtype=dtype), layout)
    check(torch.index_select, source, dim, indices(shape[dim], 5).int(), kind="indexing")
    check(torch.gather, source, dim, indices(shape[dim], *shape), kind="indexing")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128])
def test_subscripts(dtype):
    def results(x, rows, columns):
        return x[rows], x[:, rows, columns], x[rows, :, columns], x[..., [1, -1]], x[x.real > 0], x[rows.cpu()]

    check(results, seeded(4, 5, 8).to(dtype), indices(8, 3, 1) - 4, indices(8, 2), kind="indexing")


def test_embedding():
    check(functional.embedding, indices(50, 2, 7), seeded(50, 24, dtype=torch.float16), kind="indexing")


@given(
    shape=shapes,
    layout=layouts,
    dtype=st.sampled_from([torch.float32, torch.uint8, torch.int64]),
    dim=st.integers(0, 2),
)
def test_scatters_merge_repeated_indices(shape, layout, dtype, dim):
    target, values = laid_out(seeded(*shape, dtype=dtype), layout), seeded(*shape, dtype=dtype, seed=1)
    check(torch.Tensor.scatter_add_, target, dim, indices(shape[dim], *shape), values, kind="indexing")
    check(torch.index_copy, target, dim, torch.arange(shape[dim]).flip(0), values, kind="indexing")


@pytest.mark.parametrize("how", ["prod", "mean", "amax"])
def test_scatter_reduce(how):
    arguments = seeded(9, 4), 0, indices(7, 20, 4), seeded(20, 4)
    check(torch.scatter_reduce, *arguments, how, include_self=False, kind="indexing")


def test_assignment_and_masks():
    def results(x, rows):
        x[rows, 1:3] = x[0, :2] * 2
        x[x > 1] = 0.25
        x[:, x[0] < 0] *= 2
        counted = torch.repeat_interleave(rows.abs())
        return x, x.nonzero(), x.masked_select(x < 0), x.masked_scatter(x > 0, x.t()), counted

    check(results, seeded(50, 7), torch.tensor([3, 0, -1]), kind="indexing")


def test_unique():
    def results(x):
        return x.unique_consecutive(True, True), x.unique(True, True, True), x[0].unique_consecutive()

    check(results, indices(3, 4, 10), kind="indexing")


@pytest.mark.parametrize("bad", [4, -5, 2**32, -(2**40)])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, index: x[index],
        lambda x, index: functional.embedding(index, x),
        lambda x, index: x.gather(0, index[:, None]),
        lambda x, index: x.index_put_((index,), x.new_ones(())),
        lambda x, index: x.index_add_(0, index, x.new_ones(1, 8)),
        lambda x, index: x.scatter_(0, index[:, None], 1.0),
    ],
    ids=["index", "embedding", "gather", "index_put", "index_add", "scatter"],
)
def test_an_index_out_of_range_raises_and_touches_nothing(use, bad):
    memory = torch.zeros(16, 8, device="vk")
    with pytest.raises(IndexError, match="out of range"):
        use(memory[6:10], torch.tensor([bad]).to("vk")).cpu()
    assert not memory.cpu().any()


@given(shape=shapes, layout=layouts, dtype=dtypes, data=st.data())
def test_moves(shape, layout, dtype, data):
    moves = [
        lambda x: x.flip(0, 2),
        lambda x: x.roll((2, -5), (1, 2)),
        lambda x: x.roll(7),
        lambda x: x.repeat(2, 1, 3, 2),
        lambda x: x.repeat_interleave(3, 1),
        lambda x: torch.cat([x, x[:, :1]], 1),
        lambda x: functional.pad(x, (2, -1, 0, 3), value=4),
        lambda x: functional.pad(x, (1, 1, 1, 0), mode="circular"),
    ]
    check(data.draw(st.sampled_from(moves)), laid_out(seeded(*shape, dtype=dtype), layout))


@pytest.mark.parametrize("how", ["amax", "amin"])
@pytest.mark.parametrize("include_self", [False, True])
def test_extrema_of_64_bit_integers_are_scattered(how, include_self):
    """As Canny's hysteresis does. Many values share their high word, and their low words straddle 2^31."""
    target, values = (
        (seeded(size, dtype=torch.int64) // 16 << 32) + seeded(size, dtype=torch.int64, seed=1) * 123456789 % 2**32
        for size in (30, 60)
    )
    index = seeded(60, dtype=torch.int64, seed=2) % 25
    result = torch.scatter_reduce(target.to("vk"), 0, index.to("vk"), values.to("vk"), how, include_self=include_self)
    assert result.cpu().equal(torch.scatter_reduce(target, 0, index, values, how, include_self=include_self))
