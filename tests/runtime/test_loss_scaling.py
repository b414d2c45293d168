"""torch.amp.GradScaler, against the CPU's."""

import math

import pytest
import torch

import vk_runtime
from runtime.checks import check, laid_out, seeded

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("poison", [1.0, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_unscaling_finds_one_bad_element(poison, dtype):
    def unscale(*gradients):
        found, inverse = (torch.full([1], value, device=gradients[0].device) for value in (0.0, 0.125))
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, inverse)
        return found, gradients

    gradients = [seeded(*shape, dtype=dtype) for shape in ([], [0, 3], [37, 300], [5])]
    gradients[2] = laid_out(gradients[2], "permuted")
    gradients[2][36, 299] = poison
    found, _ = check(unscale, *gradients, kind="reduction")
    assert found.item() == (poison != 1)


def test_the_scale_never_grows_to_infinity():
    scale, successes = torch.tensor(2.0**127, device="vk"), torch.zeros((), dtype=torch.int32, device="vk")
    torch._amp_update_scale_(scale, successes, torch.zeros(1, device="vk"), 2.0, 0.5, 1)
    assert (scale.item(), successes.item()) == (2.0**127, 0)


def test_the_scale_falls_and_grows_and_a_step_that_overflows_is_skipped():
    def train(device):
        weight = torch.ones(3, device=device, requires_grad=True)
        optimizer, scaler = torch.optim.SGD([weight], 1.0), torch.amp.GradScaler(device, growth_interval=2)
        scales = []
        for slope in (1, 1, 1, 1, 1, math.inf, 1, math.nan, 1, 1):
            optimizer.zero_grad()
            scaler.scale((weight * slope).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, weight.tolist()

    vk_runtime.statistics.take()
    scales, weight = train("vk")
    counts = vk_runtime.statistics.take()
    assert counts["gpu"] and not counts["cpu"]
    assert (scales, weight) == train("cpu")
    assert weight == [-7] * 3
