"""Backward passes run on the GPU and give the CPU's gradients. test_opinfo.py has more forms of each."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import vk_runtime
from runtime.checks import RELATIVE, seeded
from vk_runtime.backend.operators import attention_backward, convolution_backward

pytestmark = pytest.mark.usefixtures("device")
attention = functional.scaled_dot_product_attention


def gradients(function, inputs, device, dtype):
    inputs = [each.to(device, dtype).requires_grad_() for each in inputs]
    result = function(*inputs)
    return torch.autograd.grad(result, inputs, seeded(*result.shape, dtype=torch.bfloat16).to(result))


def check_gradients(function, *shapes, dtype=torch.float32):
    inputs = [seeded(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    vk_runtime.statistics.take()
    actual = gradients(function, inputs, "vk", dtype)
    counts = vk_runtime.statistics.take()
    assert counts["gpu"] and not counts["cpu"]
    for ours, theirs in zip(actual, gradients(function, inputs, "cpu", torch.float64), strict=True):
        assert ours.dtype == dtype and (ours.cpu() - theirs).norm() < 2 * RELATIVE[dtype] * theirs.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_unet_block(dtype):
    """A convolution stores its result with the channels last, which the norms then meet."""

    def block(x, weight, gain, shift):
        x = functional.silu(functional.group_norm(functional.conv2d(x, weight / 8, padding=1), 2, gain, shift))
        return functional.layer_norm(functional.interpolate(x, scale_factor=2).flatten(2).mT, [8], gain, shift)

    check_gradients(block, (2, 8, 5, 6), (8, 8, 3, 3), (8,), (8,), dtype=dtype)


def test_a_large_convolution_is_unfolded_in_bands(monkeypatch):
    monkeypatch.setattr(convolution_backward, "_MOST_UNFOLDED", 5000)
    convolve = functools.partial(functional.conv3d, stride=(1, 2, 2), padding=(0, 1, 1), groups=2)
    check_gradients(convolve, (2, 10, 3, 8, 7), (4, 5, 2, 3, 3), (4,))


MASKS = {
    "plain": lambda device: {},
    "causal": lambda device: {"is_causal": True, "scale": 0.4},
    "boolean": lambda device: {"attn_mask": (seeded(2, 1, 20, 27) > 0).to(device)},
    "additive": lambda device: {"attn_mask": seeded(27).to(device)[None]},
}


@pytest.mark.parametrize("most", [1 << 24, 1100, 200], ids=["whole", "by heads", "by queries"])
@pytest.mark.parametrize("options", MASKS.values(), ids=MASKS)
def test_attention(monkeypatch, most, options):
    monkeypatch.setattr(attention_backward, "MOST_SCORES", most)
    monkeypatch.setattr(attention_backward, "_FEWEST_QUERIES", 8)

    def attend(*inputs):
        return attention(*(each.transpose(1, 2) for each in inputs), **options(inputs[0].device), enable_gqa=True)

    check_gradients(attend, (2, 20, 4, 16), (2, 27, 2, 16), (2, 27, 2, 8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_in_16_bits(dtype):
    check_gradients(attention, (1, 2, 64, 40), (1, 2, 77, 40), (1, 2, 77, 40), dtype=dtype)


def test_attention_can_be_differentiated_twice():
    def penalty(x):
        with sdpa_kernel(SDPBackend.MATH):  # the only one of the CPU's that can
            return torch.autograd.grad(attention(x, x, x).square().sum(), x, create_graph=True)[0]

    check_gradients(penalty, (1, 2, 6, 8))


def test_attention_takes_memory_linear_in_the_sequence(monkeypatch):
    monkeypatch.setattr(attention_backward, "MOST_SCORES", 1 << 14)

    def peak(length):
        x = seeded(1, 1, length, 8).to("vk").requires_grad_()
        torch.vk.synchronize()
        torch.vk.reset_peak_memory_stats()
        before = torch.vk.memory_allocated()
        attention(x, x, x).sum().backward()
        torch.vk.synchronize()
        return torch.vk.max_memory_allocated() - before

    assert peak(2048) < 2.2 * peak(1024) < 2048**2 * 4


def test_a_short_run_learns_as_on_the_cpu():
    def losses(device):
        torch.manual_seed(0)
        layers = nn.Conv2d(4, 8, 3, 2), nn.GroupNorm(2, 8), nn.GELU(), nn.Upsample(8, mode="bilinear"), nn.Linear(8, 8)
        model, x, found = nn.Sequential(*layers).to(device), seeded(2, 4, 8, 8).to(device), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.03)
        for _ in range(8):
            optimizer.zero_grad()
            (loss := functional.huber_loss(model(x), x.repeat(1, 2, 1, 1))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            found.append(loss.item())
        return found

    expected = losses("cpu")
    assert losses("vk") == pytest.approx(expected, rel=1e-4) and expected[-1] < 0.9 * expected[0]
