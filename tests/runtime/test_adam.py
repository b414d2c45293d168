"""The fused optimisers, against PyTorch's plain ones on the CPU in fp64."""

import math

import pytest
import torch

import vk_runtime
from runtime.checks import seeded

pytestmark = pytest.mark.usefixtures("device")


def trained(kind, settings, device, dtype):
    """A scheduler changes the rate at each step, and the scaler skips the third."""
    weights = [seeded(*shape).to(device, dtype).requires_grad_() for shape in ((5, 7), ())]
    optimizer, scaler = kind(weights, 0.1, fused=device == "vk", **settings), torch.amp.GradScaler(device, 4.0)
    for step in range(5):
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.zero_grad()
        slope = math.inf if step == 2 else 1
        scaler.scale(sum((slope * (weight * (1 + step)).sin()).sum() for weight in weights)).backward()
        scaler.step(optimizer)
        scaler.update()
    return [weight.detach().cpu().double() for weight in weights]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.AdamW, {"weight_decay": 0.3}),
        (torch.optim.Adam, {"weight_decay": 0.3, "maximize": True, "betas": (0.0, 0.9)}),
    ],
)
def test_a_fused_step_is_the_plain_one(kind, settings):
    vk_runtime.statistics.take()
    actual = trained(kind, settings, "vk", torch.float32)
    counts = vk_runtime.statistics.take()
    assert counts["gpu"] and not counts["cpu"]
    torch.testing.assert_close(actual, trained(kind, settings, "cpu", torch.float64), rtol=0, atol=1e-5)
