"""The operators behind the shortcuts, at sizes that the small models do not reach."""

import pytest
import torch
from comfy_kitchen.backends import eager
from torch.nn import functional

from comfyui_vulkan.kitchen import decoding
from comfyui_vulkan.kitchen.channels import channel_norm
from runtime.checks import assert_close, laid_out, on_device, seeded

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(("tokens", "size"), [(1, 128), (256, 128), (700, 128), (300, 80), (70, 16)])
def test_a_new_token_enters_the_cache_and_attends_to_it(tokens, size):
    query, (key, value) = 3 * seeded(2, 1, 6 * size), seeded(2, 2, 1, 2 * size)
    cache, matrices, gain = seeded(2, 2, 2, tokens + 3, size), seeded(1, 1, 1, size // 2, 2, 2), seeded(size)
    cache[..., tokens - 1 :, :] = torch.nan  # as torch.empty may leave it

    on_gpu = on_device(cache)
    new = [on_device(tensor) for tensor in (query, key, value)]
    actual = decoding.attend(*new, *on_gpu[..., :tokens, :], on_device(matrices), None, (on_device(gain), 1e-6))

    cache, matrices = cache.double(), matrices.double()
    query, key, value = (tensor.double().view(2, -1, 1, size) for tensor in (query, key, value))
    cache[0, :, :, tokens - 1 : tokens] = eager.rms_rope_split_half1(key, matrices, gain.double())
    cache[1, :, :, tokens - 1 : tokens] = value
    query = eager.apply_rope_split_half1(query, matrices)
    expected = functional.scaled_dot_product_attention(query, *cache[..., :tokens, :], enable_gqa=True)
    assert_close(on_gpu, cache)
    assert_close(actual, expected.view(2, 1, -1))


@pytest.mark.parametrize("layout", ["contiguous", "gapped"])
def test_channel_norm_of_vectors_too_long_for_fp16_and_of_zeros(layout):
    video, gain = 15000 * seeded(2, 96, 3, 5, 7, dtype=torch.float16), seeded(96, 1, 1, 1)
    video = video.clamp(-60000, 60000)
    video[:, :, 0, 0] = 0
    actual = channel_norm(on_device(laid_out(video, layout)), on_device(gain), 1e-24 / 96)
    assert actual.is_contiguous()
    assert_close(actual, functional.normalize(video.double()) * 96**0.5 * gain)
