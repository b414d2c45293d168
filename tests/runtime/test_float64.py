"""Double precision, which the baseline tier computes with integers, and complex numbers."""

import math

import numpy
import pytest
import torch

from runtime.checks import check, seeded

pytestmark = pytest.mark.usefixtures("plain_tier")

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.0,
    3.0,
    -3.0,
    2.5,
    1e-300,
    1e300,
    -1e308,
    2.0**53,
    math.inf,
    -math.inf,
    math.nan,
]


def spread(seed, octaves):
    """Numbers of every size, with the special ones in every pairing between seeds 0 and 1."""
    special = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=torch.float64)] * 2)[:, seed]
    sizes = torch.exp2(seeded(3000, dtype=torch.float64, seed=seed + 2) * octaves)
    return torch.cat([special, seeded(3000, dtype=torch.float64, seed=seed) * sizes])


@pytest.mark.parametrize("octaves", [1, 400])
def test_arithmetic_is_correctly_rounded(plain_tier, octaves):
    def results(x, y):
        return x + y, x - y, x * y, x / y, x.floor(), x.round(), x.float(), x < y, x == y, x.float().double()

    # A card's own sum and product may flush subnormal numbers.
    flushed = 0 if plain_tier == "baseline" else torch.finfo(torch.float64).tiny
    x, y = (values.where(~(values.abs() < flushed), 0) for values in (spread(0, octaves), spread(1, octaves)))
    for actual, expected in zip(results(x.to("vk"), y.to("vk")), results(x, y), strict=True):
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=flushed, equal_nan=True)


def test_remainders_and_roots_are_exact():
    x, y = spread(0, 100), spread(1, 100)
    with numpy.errstate(invalid="ignore"):
        numpy.testing.assert_array_equal(x.to("vk").fmod(y.to("vk")).cpu(), numpy.fmod(x.numpy(), y.numpy()))
        numpy.testing.assert_array_equal(x.to("vk").sqrt().cpu(), numpy.sqrt(x.numpy()))


def test_floored_division():
    x, y = seeded(200, dtype=torch.float64) * 9, seeded(200, dtype=torch.float64, seed=1)
    check(lambda x, y: (x // y, x % y, x.logical_xor(y.round())), x, y, kind="elementwise")


def test_integers_convert_exactly():
    whole = torch.tensor([0, 1, -1, 2**53 + 1, 2**53 + 3, -(2**62) - 513, 2**63 - 1025, -(2**63)])
    assert whole.to("vk").double().cpu().equal(whole.double())
    assert whole.double().to("vk").long().cpu().equal(whole.double().long())


@pytest.mark.parametrize("name", ["sin", "cos", "exp", "expm1", "log", "log2", "log1p", "tanh", "pow", "atan2"])
def test_functions_are_right_to_the_last_places(name):
    function, x = getattr(torch, name), torch.cat([spread(0, 2), spread(0, 300)])
    inputs = (x, spread(1, 2).repeat(2)) if name in ("pow", "atan2") else (x,)
    actual = function(*(tensor.to("vk") for tensor in inputs)).cpu()
    torch.testing.assert_close(
        actual, function(*inputs), rtol=2e-14 if name == "pow" else 2e-15, atol=1e-307, equal_nan=True
    )


def test_log_gamma():
    x = torch.cat([spread(0, 3), torch.arange(-5.0, 40, 0.25)])
    torch.testing.assert_close(x.to("vk").lgamma().cpu(), x.lgamma(), rtol=1e-14, atol=2e-14, equal_nan=True)


def test_sums_and_products():
    a, b = seeded(3, 40, 70, dtype=torch.float64), seeded(3, 70, 9, dtype=torch.float64)
    check(lambda a, b: (a @ b, a.sum(), a.mean(1), a.cumsum(2)), a, b, kind="reduction")


def test_rotary_table():
    def table(positions):
        scale = torch.linspace(0, 54 / 56, 28, dtype=torch.float64, device=positions.device)
        angles = torch.einsum("...n,d->...nd", positions, 1.0 / 10000**scale)
        return torch.stack([angles.cos(), -angles.sin()], -1)

    check(table, torch.arange(0, 600, 7, dtype=torch.float64)[None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_complex_rotation(dtype):
    def rotated(pairs, angles):
        turn = torch.polar(torch.ones_like(angles), angles)
        z = torch.view_as_complex(pairs) * torch.cat([turn, torch.exp(1j * angles).conj()], 1)
        z *= 0.5 - 2j
        return torch.view_as_real(z[[2, 0]] / (z[:1] + 1)), z.abs(), z.to(torch.complex64).angle()

    check(rotated, seeded(3, 8, 2, dtype=dtype), seeded(3, 4, dtype=dtype))
