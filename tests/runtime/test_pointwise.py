"""Elementwise operators: every row of the table, and any layout."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import vk_runtime
from runtime.checks import FLOATS, check, laid_out, layouts, seeded

pytestmark = pytest.mark.usefixtures("plain_tier")

SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 0.5, 2, -2.5, 3, -3, 20.5, 1e-20, 1e30, -1e30, math.inf, -math.inf, math.nan])
UNARY = "sin cos tan asin acos atan tanh asinh acosh atanh sinh cosh exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf"
BINARY = "div pow fmod remainder atan2 hypot maximum fmin copysign"
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 8, 17]), max_size=3)


def spread(seed, octaves):
    """Numbers of every size, with the special ones in every pairing between seeds 0 and 1."""
    sizes = torch.exp2((seeded(3000, seed=seed + 2) * octaves).clamp(-60, 120))
    return torch.cat([torch.cartesian_prod(SPECIAL, SPECIAL)[:, seed], seeded(3000, seed=seed) * sizes])


@pytest.mark.parametrize("names", [UNARY, BINARY], ids=["unary", "binary"])
def test_each_element_is_right_to_its_own_last_places(names):
    x, y = torch.cat([spread(0, 2), spread(0, 40)]), spread(1, 1).repeat(2)
    inputs = (x, y) if names is BINARY else (x,)
    on_device = [tensor.to("vk") for tensor in inputs]
    results = {name: getattr(torch, name)(*on_device) for name in names.split()}
    for name, actual in results.items():
        expected = getattr(torch, name)(*(tensor.double() for tensor in inputs)).float()
        rtol = 4e-6 if name == "pow" else 1e-6
        torch.testing.assert_close(
            actual.cpu(), expected, rtol=rtol, atol=3e-38, equal_nan=True, msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_activations(dtype):
    def activations(x):
        gelus = functional.gelu(x), functional.gelu(x, approximate="tanh")
        return *gelus, functional.silu(x), x.sigmoid(), functional.mish(x), functional.softplus(x), functional.elu(x)

    check(activations, seeded(1000, dtype=dtype) * 4, kind="elementwise", noise=1e-7)
    extremes = torch.tensor([-6e4, -200, -90, 90, 200, 6e4], dtype=dtype).repeat(4)
    # The tails vanish at the foot of fp32's range, as they do on the CPU.
    for actual, expected in zip(activations(extremes.to("vk")), activations(extremes.double()), strict=True):
        torch.testing.assert_close(actual.cpu(), expected.to(dtype), rtol=1e-6, atol=1e-37)


def test_whole_quotients_are_exact():
    divisors, quotients = torch.arange(1.0, 300)[:, None].to("vk"), torch.arange(-200.0, 200)
    products = divisors * quotients.to("vk")
    for result in (products / divisors, products // divisors, (products + divisors / 2) // divisors):
        assert result.cpu().equal(quotients.expand(299, -1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_wrap_and_round_as_on_the_cpu(dtype):
    def results(a, b):
        return a * b + a, a // b, a % b, a.fmod(b), a << b, a >> b, ~a & b | a ^ 5, a.abs(), a**3, a > b

    limits = torch.iinfo(dtype)
    a = torch.cat([seeded(200, dtype=dtype), torch.tensor([limits.max, limits.min + 1] * 4, dtype=dtype)])
    b = seeded(208, dtype=dtype, seed=1)
    b = b.where(b != 0, 3)
    for actual, expected in zip(results(a.to("vk"), b.to("vk")), results(a, b), strict=True):
        assert actual.dtype == expected.dtype and actual.cpu().equal(expected)


@given(shape=shapes, first=layouts, second=layouts, dtype=st.sampled_from([*FLOATS, torch.int64]), data=st.data())
def test_any_layout_and_broadcast(shape, first, second, dtype, data):
    smaller = [data.draw(st.sampled_from([size, 1])) for size in shape][data.draw(st.integers(0, len(shape))) :]
    a, b = laid_out(seeded(*shape, dtype=dtype), first), laid_out(seeded(*smaller, dtype=dtype, seed=1), second)
    result = check(lambda a, b: torch.add(a, b, alpha=3), a, b, kind="elementwise")
    assert result.is_contiguous() == (a + b).is_contiguous()
    check(lambda a, b: a.mul_(b), a, b, kind="elementwise")


def test_scalars_follow_the_rules_of_promotion():
    def results(half, whole):
        wide = torch.tensor(2.5, dtype=torch.float64)
        return half * wide, whole * 0.5, whole / whole, half == 0.1, whole.byte() + 200, (whole > 0) + (whole > 5)

    half, whole = torch.tensor([0.1, 2, -3]).half(), torch.tensor([100, 2, -3])
    torch.testing.assert_close([r.cpu() for r in results(half.to("vk"), whole.to("vk"))], list(results(half, whole)))


def test_a_chain_in_place_is_one_launch_whatever_its_numbers():
    x = seeded(64).to("vk")
    for scale in (2.0, 3.0):
        expected = x.cpu().mul(scale).add(1).clamp(max=scale).tanh()
        vk_runtime.statistics.take()
        x.mul_(scale).add_(1).clamp_(max=scale).tanh_()
        assert vk_runtime.statistics.take()["gpu"] == {"elementwise": 1}
        torch.testing.assert_close(x.cpu(), expected)


def test_invalid_calls_get_the_errors_of_pytorch(monkeypatch):
    monkeypatch.delenv("VKRT_STRICT")
    x = seeded(3).to("vk")
    with pytest.raises(RuntimeError, match="must match the size"):
        x + x[:2]
    with pytest.raises(RuntimeError, match="can't be cast"):
        x.long().add_(x)
    with pytest.raises(RuntimeError, match="more than one element"):
        x.expand(2, 3).add_(1)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    assert x.add_(x)[:1].add_(x[1:2]).item() == 2 * seeded(3)[:2].sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_factories(dtype):
    def made(like):
        options = {"dtype": like.dtype, "device": like.device}
        ramps = torch.arange(9, -300, -7, **options), torch.linspace(-4, 50, 28, **options)
        return *ramps, torch.eye(3, 5, **options), torch.full((2, 3), 7, **options), like.triu(1), like.tril_(-1)

    check(made, seeded(2, 5, 4, dtype=dtype))
