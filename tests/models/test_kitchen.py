"""The comfy-kitchen backend against comfy-kitchen's own definitions, computed on the CPU in double precision."""

import comfy_kitchen
import pytest
import torch
from comfy_kitchen.backends import eager

import vk_runtime
from comfyui_vulkan import kitchen
from runtime.checks import assert_close, laid_out, on_device, seeded

HEADS, TOKENS, LENGTH = 3, 37, 128


@pytest.fixture(scope="module", autouse=True)
def _registered(device):
    kitchen.register()


def compare(name, *args, launches, noise=4e-6, **kwargs):
    """Returns the device's results. `launches` is all that the GPU may have run, or None for anything."""
    expected = getattr(eager, name)(*[tensor.double().clone() for tensor in args], **kwargs)
    tensors = [on_device(tensor) for tensor in args]
    vk_runtime.statistics.take()
    actual = getattr(comfy_kitchen, name)(*tensors, **kwargs)
    launched = vk_runtime.statistics.take()["gpu"]
    assert launched == launches if launches else launched
    actual, expected = ([side] if torch.is_tensor(side) else side for side in (actual, expected))
    for result, reference, source, tensor in zip(actual, expected, args, tensors, strict=False):
        assert result.dtype == source.dtype
        assert (result is tensor) == name.endswith("_")
        assert_close(result, reference, noise)
    return actual


@pytest.mark.parametrize("suffix", ["", "_", "1", "1_"])
@pytest.mark.parametrize("pairing", ["", "_split_half"])
@pytest.mark.parametrize("family", ["apply_rope", "rms_rope"])
def test_each_rope_function_is_one_launch_for_each_tensor(family, pairing, suffix):
    count = 1 if "1" in suffix else 2
    packed = seeded(2, TOKENS, 3, HEADS, LENGTH, dtype=torch.bfloat16).unbind(2)[:count]
    gains = seeded(2, LENGTH, dtype=torch.bfloat16).unbind()[: count if family == "rms_rope" else 0]
    matrices = seeded(1, TOKENS, 1, LENGTH // 2, 2, 2)
    compare(family + pairing + suffix, *packed, matrices, *gains, launches={"rope": count})


@pytest.mark.parametrize(
    ("name", "length", "dtype", "layout"),
    [
        ("rms_rope1", 120, torch.float16, "shifted"),
        ("rms_rope1", 96, torch.float32, "contiguous"),
        ("rms_rope_split_half1", 10, torch.float32, "permuted"),
        ("rms_rope_split_half1", 80, torch.float16, "gapped"),
    ],
)
def test_odd_head_sizes_and_layouts(name, length, dtype, layout):
    x = laid_out(seeded(2, HEADS, TOKENS, length, dtype=dtype), layout)
    matrices = laid_out(seeded(2, 1, TOKENS, length // 2, 2, 2, dtype=dtype), layout)
    compare(name, x, matrices, seeded(length, dtype=dtype), epsilon=0.25, launches={"rope": 1})


def test_matrices_of_a_longer_sequence_are_trimmed_and_strides_are_kept():
    x = seeded(1, TOKENS, HEADS, LENGTH).transpose(1, 2)
    (result,) = compare("apply_rope1", x, seeded(1, 1, TOKENS + 5, LENGTH // 2, 2, 2), launches={"rope": 1})
    assert result.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("name", ["rms_rope_split_half", "rms_rope_split_half_"])
def test_rotating_part_of_each_head(name):
    q, k = seeded(1, TOKENS, HEADS, LENGTH), seeded(1, TOKENS, 2, LENGTH)
    compare(name, q, k, seeded(1, TOKENS, 1, 48, 2, 2), seeded(LENGTH), rot_dim=96, launches={"norm": 2, "rope": 2})


def test_what_the_kernel_refuses_still_runs_on_the_gpu():
    compare("apply_rope1", seeded(1, HEADS, TOKENS, 6), seeded(1, 1, TOKENS, 3, 2, 2), launches=None)


def test_overlapping_tensors_are_refused_in_place():
    x, matrices = torch.ones(1, 1, 4, 8, device="vk"), torch.ones(1, 1, 4, 4, 2, 2, device="vk")
    with pytest.raises(ValueError, match="non-overlapping"):
        comfy_kitchen.apply_rope_(x, x, matrices)


def test_cpu_tensors_stay_with_the_eager_backend():
    x, matrices = seeded(1, 1, 4, 8), seeded(1, 1, 4, 4, 2, 2)
    assert torch.equal(comfy_kitchen.apply_rope1(x, matrices), eager.apply_rope1(x, matrices))


@pytest.mark.parametrize("name", ["adaln", "rms_adaln"])
def test_adaptive_norms_are_one_launch(name):
    scale, shift = seeded(2, 1, 512, dtype=torch.bfloat16).chunk(2, dim=-1)
    compare(name, seeded(2, TOKENS, 256, dtype=torch.bfloat16) + 3, scale, shift, launches={"norm": 1})


def test_unknown_argument_goes_to_the_eager_backend(monkeypatch):
    monkeypatch.setattr(eager, "apply_rope1", lambda x, freqs_cis, gain: gain)
    ours = comfy_kitchen.registry.get_implementation("apply_rope1", kitchen.NAME)
    assert ours(x=torch.ones(1, 1, 4, 8, device="vk"), freqs_cis=torch.ones(1, 1, 4, 4, 2, 2, device="vk"), gain=3) == 3
