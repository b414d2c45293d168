"""The operators behind the shortcuts, at sizes that the small models do not reach."""

import pytest
import torch
from torch.nn import functional

from comfyui_vulkan.kitchen.channels import channel_norm
from runtime.checks import assert_close, check, laid_out, on_device, seeded

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(("tokens", "size"), [(1, 128), (256, 128), (700, 128), (300, 80), (70, 16)])
def test_one_query_attends_to_a_cache(tokens, size):
    cache = seeded(2, 2, 2, tokens + 3, size)
    cache[..., tokens:, :] = torch.nan  # as torch.empty may leave it
    query = 3 * seeded(2, 6, 1, size)
    check(functional.scaled_dot_product_attention, query, *cache[..., :tokens, :], enable_gqa=True, kind="attention")


@pytest.mark.parametrize("layout", ["contiguous", "gapped"])
def test_channel_norm_of_vectors_too_long_for_fp16_and_of_zeros(layout):
    video, gain = 15000 * seeded(2, 96, 3, 5, 7, dtype=torch.float16), seeded(96, 1, 1, 1)
    video = video.clamp(-60000, 60000)
    video[:, :, 0, 0] = 0
    actual = channel_norm(on_device(laid_out(video, layout)), on_device(gain), 1e-24 / 96)
    assert actual.is_contiguous()
    assert_close(actual, functional.normalize(video.double()) * 96**0.5 * gain)
