"""Linear layers and attention in int8, on dot4 and on matrix cores."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import vk_runtime
from conftest import fresh_device
from runtime.checks import assert_close, laid_out, layouts, on_device, seeded
from vk_runtime.backend.recording import record


@pytest.fixture(scope="module", params=["matrix", "portable"], autouse=True)
def always(request):
    with fresh_device(VKRT_TIER=request.param, VKRT_INT8="always"):
        yield


def launched(function, *args, **kwargs):
    """Its result on the device, and the launches that it took by kind."""
    args = [on_device(arg) if torch.is_tensor(arg) and arg.is_cpu else arg for arg in args]
    vk_runtime.statistics.take()
    result = function(*args, **kwargs)
    counts = vk_runtime.statistics.take()
    assert not counts["cpu"]
    counts["gpu"].pop("probe", None)  # of the matrices' layout, by whichever test comes first
    return result, counts["gpu"]


def row_errors(actual, expected):
    return (actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)


def in_int8(source, weight, *bias):
    result, launches = launched(F.linear, source, weight, *bias)
    assert "int8 linear" in launches
    assert "linear" not in launches
    return result


def rotated_codes(rows):
    """The definition, in double precision: groups of 256, then of 64 with zeros, and a scale for each row."""
    rows, smallest = F.pad(rows.double(), (0, -rows.shape[-1] % 64)), 0.5 - torch.eye(4).flip(0).double()
    small = torch.kron(torch.kron(smallest, smallest), smallest)
    whole, left = divmod(rows.shape[-1], 256)
    rotated = rows @ torch.block_diag(*[torch.kron(smallest, small)] * whole, *[small] * (left // 64))
    scales = rotated.abs().amax(-1, keepdim=True) / 127
    return (rotated / scales).round() * scales


@pytest.mark.parametrize("k", [256, 72, 600, 4480])
def test_the_result_is_that_of_the_rotated_codes(k):
    source, weight, bias = (seeded(*shape, dtype=torch.float16) for shape in ((37, k), (40, k), (40,)))
    expected = rotated_codes(source) @ rotated_codes(weight).T + bias
    # fp32 may round a code the other way where double precision finds it next to a half.
    assert row_errors(in_int8(source, weight, bias), expected).median() < 2**-11


@given(st.sampled_from([19, 64, 200]), st.sampled_from([33, 36]), layouts, layouts)
def test_any_layout(k, n, source_layout, weight_layout):
    source, weight = seeded(2, 9, k, dtype=torch.bfloat16), seeded(n, k, dtype=torch.bfloat16)
    result = in_int8(laid_out(source, source_layout), laid_out(weight, weight_layout))
    assert row_errors(result, source.double() @ weight.double().T).max() < 0.02


def test_outlier_channels_do_no_harm():
    source, weight = seeded(32, 512, dtype=torch.bfloat16), seeded(64, 512, dtype=torch.bfloat16)
    source[:, ::100] *= 60
    assert row_errors(in_int8(source, weight), source.double() @ weight.double().T).median() < 0.012


def test_zero_huge_tiny_and_non_finite_rows_leave_the_others_alone():
    source, weight = seeded(32, 512, dtype=torch.bfloat16), seeded(64, 512, dtype=torch.bfloat16) / 64
    source[0], weight[5] = 0, 0
    source[1] *= 6e37
    source[2] *= 1e-25
    source[3] = source[3].sign() * 1e38
    source[30, 7], source[31, 500] = torch.inf, torch.nan
    result = in_int8(source, weight).cpu()
    assert not result[0].any()
    assert not result[:30, 5].any()
    assert row_errors(result[1:30], source[1:30].double() @ weight.double().T).max() < 0.02
    assert not result[30:].isfinite().any()


@pytest.mark.parametrize(("rows", "dtype"), [(32, torch.float32), (4, torch.float16)])
def test_fp32_and_a_few_rows_stay_exact(rows, dtype):
    source, weight = seeded(rows, 64, dtype=dtype), seeded(40, 64, dtype=dtype)
    result, launches = launched(F.linear, source, weight)
    assert launches == {"linear": 1}
    assert_close(result, source.double() @ weight.double().T)


def test_layers_that_read_one_input_share_its_codes():
    source, *weights = (seeded(32, 256, dtype=torch.float16, seed=seed) for seed in range(4))
    results, launches = launched(lambda x, *weights: [F.linear(x, weight) for weight in weights], source, *weights)
    assert launches == {"quantize": 3 + 1, "int8 linear": 3}
    for result, weight in zip(results, weights, strict=True):
        assert result.cpu().equal(in_int8(source, weight).cpu())


@pytest.mark.parametrize(
    "change",
    [
        lambda x, other: x.mul_(-2),
        lambda x, other: x[3:5].zero_(),
        lambda x, other: x.copy_(other),
        lambda x, other: x.copy_(other.to("vk")),
        lambda x, other: x.view(torch.int16).bitwise_xor_(1024),
        lambda x, other: x.normal_(),
        lambda x, other: x.t_(),
        lambda x, other: x.set_(x.untyped_storage(), 256, (255, 256), (256, 1)),
    ],
)
def test_shared_codes_follow_a_change(change):
    source, other, weight = (seeded(256, 256, dtype=torch.float16, seed=seed) for seed in range(3))
    x, weight = source.to("vk"), weight[:32].to("vk")
    F.linear(x, weight)
    change(x, other)
    assert F.linear(x, weight).cpu().equal(F.linear(x.cpu().contiguous().to("vk"), weight).cpu())


def test_a_graph_quantises_its_own_input():
    first, second, weight = (seeded(32, 256, dtype=torch.float16, seed=seed).to("vk") for seed in range(3))
    F.linear(first, weight)
    _, graph = record(lambda: F.linear(first, weight) + F.linear(first, weight), [first])
    assert graph.replay([second], lambda: None).cpu().equal(2 * F.linear(second, weight).cpu())


def attention_errors(query, key, value, *mask, **options):
    result, launches = launched(vk_runtime.int8_attention, query, key, value, *mask, **options)
    assert launches["int8 attention"] == 1
    assert "attention" not in launches
    wide = [each.double() if each.is_floating_point() else each for each in (query, key, value, *mask)]
    return row_errors(result, F.scaled_dot_product_attention(*wide, **options))


@pytest.mark.parametrize(
    ("shapes", "dtype", "options"),
    [
        ([(1, 2, 70, 128), (1, 2, 200, 128), (1, 2, 200, 128)], torch.bfloat16, {}),
        ([(2, 4, 33, 40), (1, 2, 77, 40), (1, 2, 77, 24), (33, 77)], torch.float16, {"enable_gqa": True}),
        ([(2, 70, 80)] * 3, torch.float16, {"is_causal": True, "scale": 0.1}),
    ],
)
def test_attention(shapes, dtype, options):
    errors = attention_errors(*(seeded(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)), **options)
    assert errors.median() < 0.012
    assert errors.max() < 0.04


def test_attention_ignores_what_all_keys_share_and_follows_each_tokens_size():
    query, key, value = (seeded(1, 2, 96, 64, dtype=torch.float16, seed=seed) for seed in range(3))
    query[:, :, :32] /= 8
    key[:, :, 48:] /= 8
    key[..., ::9] += 50
    assert attention_errors(query, key, value).median() < 0.012


def test_attention_is_exact_unless_asked_and_in_fp32():
    inputs = [seeded(1, 2, 40, 32, seed=seed) for seed in range(3)]
    assert launched(F.scaled_dot_product_attention, *(each.half() for each in inputs))[1] == {"attention": 1}
    assert launched(vk_runtime.int8_attention, *inputs)[1] == {"attention": 1}
