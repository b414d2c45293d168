"""Reductions, cumulative sums and sorting."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.checks import FLOATS, check, laid_out, layouts, seeded

pytestmark = pytest.mark.usefixtures("plain_tier")

shapes = st.lists(st.sampled_from([1, 2, 5, 8, 36, 67]), min_size=1, max_size=3)
dtypes = st.sampled_from([*FLOATS, torch.int64])


@given(shape=shapes, layout=layouts, dtype=dtypes, keepdim=st.booleans(), data=st.data())
def test_any_dimensions_and_layout(shape, layout, dtype, keepdim, data):
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    name = data.draw(st.sampled_from(["sum", "amax", "var" if dtype.is_floating_point else "any"]))
    options = {"correction": 0} if name == "var" else {}
    source = laid_out(seeded(*shape, dtype=dtype), layout)
    check(getattr(torch, name), source, dims, keepdim=keepdim, kind="reduction", **options)


@pytest.mark.parametrize("shape", [(1, 300_007), (300_000, 4), (3001, 520)])
def test_long_reductions_take_several_stages(shape):
    check(lambda x: (x.sum(0), x.mean(1), x.argmax(0), x.argmin()), seeded(*shape) + 1, kind="reduction")


def test_nothing_is_lost_on_the_way():
    check(lambda x: (x.mean(), x.std(), x.norm()), seeded(4096).abs().half() * 500)
    check(torch.var, seeded(4096) + 1000, noise=1e-5)
    check(lambda x: x.logsumexp(1), torch.tensor([[1000.0, 1001], [-math.inf, -math.inf]]))


def test_the_first_extreme_wins_and_nan_is_one():
    x = torch.tensor([[1, 7, 7, -2, -2], [3, math.nan, 9, math.nan, 0], [-math.inf] * 5])
    check(lambda x: (*x.max(1), *x.min(1), x.argmax(), x.amax(0)), x)


def test_empty_reductions():
    check(lambda x: (x.sum(1), x.prod(1), x.mean(1), x.all(1), x.sum(0)), torch.ones(3, 0))
    with pytest.raises(IndexError, match="non-zero size"):
        torch.ones(3, 0, device="vk").amax(1)


@given(length=st.sampled_from([1, 32, 33, 1100]), dim=st.integers(0, 2), layout=layouts, dtype=dtypes)
def test_cumulative_sums(length, dim, layout, dtype):
    source = laid_out(seeded(length, 2, 3, dtype=dtype).movedim(0, dim).contiguous(), layout)
    check(torch.cumsum, source, dim, kind="reduction")


@given(length=st.sampled_from([1, 8, 9, 65, 700]), descending=st.booleans(), layout=layouts, data=st.data())
def test_sorting_is_stable(length, descending, layout, data):
    source = (seeded(length, 3) * 9).round()
    source[length // 2, 0] = math.nan
    check(torch.sort, laid_out(source, layout), dim=0, descending=descending, stable=True, kind="reduction")
    check(torch.topk, seeded(3, length), data.draw(st.integers(1, length)), largest=descending, kind="reduction")


def test_order_statistics_and_searches():
    def results(x, table):
        return x.median(), *x.median(1), x.quantile(0.75, 1), torch.bucketize(x, table), torch.isin(x.round(), table)

    check(results, seeded(4, 41), torch.tensor([-1.0, 0, 0.5, 2]), kind="reduction")


def test_small_systems_are_solved(monkeypatch):
    matrix = seeded(4, 4).fill_diagonal_(0)
    check(lambda a, b: (torch.linalg.solve(a, b), torch.linalg.inv(a)), matrix, seeded(4))
    monkeypatch.delenv("VKRT_STRICT")
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.linalg.solve(torch.ones(2, 2, device="vk"), torch.ones(2, device="vk"))
