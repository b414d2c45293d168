"""The operators behind the shortcuts, at sizes that the small models do not reach."""

import pytest
import torch
from torch.nn import functional

from comfyui_vulkan.lowbit.weights import packed
from qlinear_op.kernels.planners import linear
from runtime.checks import assert_close, check, laid_out, on_device, seeded
from vk_runtime.fused import Decoder, DecoderWeights, channel_norm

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


@pytest.mark.parametrize("merged", [False, True])
def test_decoder_layer_with_projections_apart_or_merged(merged):
    widths = {"query": 64, "key": 32, "value": 32, "output": 64, "gate": 64, "up": 64, "down": 64}
    layers = dict(zip(widths, (seeded(sum(widths.values()), 64) / 8).split(list(widths.values())), strict=True))
    x, cache = seeded(2, 1, 64), seeded(2, 2, 2, 5, 16)
    quarter_turns = torch.tensor([[0.0, -1.0], [1.0, 0.0]]).expand(1, 1, 1, 8, 2, 2)

    def through(name, x):
        return x @ layers[name].double().T

    def turned(x):
        return torch.cat([-x[..., 8:], x[..., :8]], -1)

    query, key, value = (through(name, x.double()).view(2, -1, 1, 16) for name in ("query", "key", "value"))
    keys, values = torch.cat([cache[..., 1:3, :], torch.stack([turned(key), value])], -2)
    attended = functional.scaled_dot_product_attention(turned(query), keys, values, enable_gqa=True)
    middle = x + through("output", attended.view(x.shape))
    expected = middle + through("down", functional.silu(through("gate", middle)) * through("up", middle))

    def projections(*names):
        weights = [layers[name] for name in names]
        return tuple((None, None, None, *packed(w.to("vk"))) for w in ([torch.cat(weights)] if merged else weights))

    weights = dict.fromkeys(DecoderWeights._fields) | {"activation": "silu"}
    weights |= {"query_key_value": projections("query", "key", "value"), "gate_up": projections("gate", "up")}
    weights |= {name: projections(name)[0] for name in ("output", "down")}
    actual = Decoder(linear)(
        x.to("vk"), DecoderWeights(**weights), quarter_turns.to("vk"), *cache.to("vk"), range(1, 4)
    )
    assert_close(actual, expected, 1e-5)
