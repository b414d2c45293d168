"""A trained diffusion model, whose weights and activations have the outliers that seeded ones lack."""

import functools

import pytest
import torch

import vk_runtime

pytestmark = pytest.mark.network
MODEL, STEPS = "google/ddpm-cifar10-32", 2


@pytest.fixture(scope="module")
def draw():
    """A picture between -1 and 1, by DDIM from one seed."""
    from diffusers import DDIMScheduler, UNet2DModel

    network = UNet2DModel.from_pretrained(MODEL)
    scheduler = DDIMScheduler.from_pretrained(MODEL)
    scheduler.set_timesteps(STEPS)

    @functools.cache
    @torch.no_grad()
    def draw(device, dtype):
        weights = {name: tensor.to(device, dtype) for name, tensor in network.state_dict().items()}
        x = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(device)
        for timestep in scheduler.timesteps:
            noise = torch.func.functional_call(network, weights, (x.to(dtype), timestep)).sample
            x = scheduler.step(noise.float(), timestep, x).prev_sample
        return x.cpu()

    return draw


@pytest.mark.parametrize(
    ("dtype", "decibels"), [(torch.float32, 100), pytest.param(torch.float16, 50, marks=pytest.mark.slow)], ids=str
)
def test_ddpm_draws_the_picture_that_the_cpu_draws(device, draw, dtype, decibels):
    expected = draw("cpu", torch.float32)
    vk_runtime.statistics.take()
    actual = draw("vk", dtype)
    assert {"convolution", "attention", "norm"} <= vk_runtime.statistics.take()["gpu"].keys()
    assert expected.diff().abs().mean() < expected.std() / 2, "a picture's neighbouring pixels are alike"
    psnr = 10 * torch.log10(4 / (actual - expected).square().mean())
    print(f"PSNR in {dtype}: {psnr:.0f} dB")
    assert psnr > decibels
