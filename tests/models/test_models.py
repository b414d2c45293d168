"""Small seeded copies of the real architectures: patched ComfyUI under VKRT_STRICT=1 against stock ComfyUI on the CPU.

Each runs in fp32, where any fault stands out from the rounding, and the most used ones also in the types that ComfyUI
chooses. With MODELS_ALL=1 every one runs in those types in every tier. It is one file so that it needs few processes.
"""

import functools
import os
from contextlib import ExitStack
from typing import NamedTuple

import numpy
import pytest
import torch

from models.sides import Side

EVERYTHING = os.environ.get("MODELS_ALL") == "1"
FP32 = "portable --force-fp32"
TIERS = ["matrix", "portable", "baseline"]

# Bounds on the root-mean-square error, as a share of the result's. No single element may be off by ten times as much.
FP32_ERROR = 5e-5
NARROW_ROUNDINGS = 4

SAMPLERS = """
    euler euler_cfg_pp euler_ancestral euler_ancestral_cfg_pp heun heunpp2 exp_heun_2_x0 exp_heun_2_x0_sde dpm_2
    dpm_2_ancestral lms dpm_fast dpm_adaptive dpmpp_2s_ancestral dpmpp_2s_ancestral_cfg_pp dpmpp_sde dpmpp_sde_gpu
    dpmpp_2m dpmpp_2m_cfg_pp dpmpp_2m_sde dpmpp_2m_sde_gpu dpmpp_2m_sde_heun dpmpp_2m_sde_heun_gpu dpmpp_3m_sde
    dpmpp_3m_sde_gpu ddpm lcm ipndm ipndm_v deis res_multistep res_multistep_cfg_pp res_multistep_ancestral
    res_multistep_ancestral_cfg_pp gradient_estimation gradient_estimation_cfg_pp er_sde seeds_2 seeds_3 sa_solver
    sa_solver_pece ddim uni_pc uni_pc_bh2
""".split()  # noqa: SIM905

REPLAYED = ["sdxl", "sd3", "flux", "flux2", "zimage", "qwen-image", "krea2", "wan", "ltxv"]
CONTROLS = ["sd15", "union", "control-lora", "t2i-adapter", "sd3", "sd3.5", "qwen-image", "qwen-fun"]
CONTROLS += ["flux", "flux-union", "flux-mistoline"]

TRANSFORMER = {"linear", "attention", "norm"}
ROTARY = TRANSFORMER | {"rope"}
UNET = TRANSFORMER | {"convolution"}
VAE = {"convolution", "norm"}


class Case(NamedTuple):
    scene: tuple
    kinds: set
    """Kinds of kernel that must have run."""
    much_used: bool = False
    slow: bool = False


CASES = [
    *(Case(("diffusion:text_to_image", name), ROTARY, much_used=True) for name in ("flux", "wan")),
    Case(("diffusion:text_to_image", "krea2"), ROTARY, much_used=True, slow=True),
    Case(("diffusion:text_to_image", "flux2"), ROTARY, slow=True),
    *(Case(("diffusion:text_to_image", name), ROTARY) for name in ("zimage", "qwen-image", "chroma", "ltxv")),
    Case(("diffusion:text_to_image", "sd3"), UNET),
    Case(("diffusion:text_to_image", "sd15"), UNET),
    Case(("diffusion:text_to_image", "sdxl"), UNET, much_used=True),
    Case(("video:h3", "network"), ROTARY),
    Case(("video:h3", "table"), ROTARY),
    Case(("video:h3_past_the_largest_allocation",), TRANSFORMER),
    *(Case(("video:ltx2", version), TRANSFORMER, slow=version == "2") for version in ("2", "2.3")),
    *(Case(("video:wan22", name), ROTARY) for name in ("wan22-i2v", "wan22-5b")),
    Case(("video:h3_vae",), UNET),
    *(Case((f"video:{name}_sound_vae",), {"convolution"}, slow=True) for name in ("h3", "ltx2")),
    *(Case((f"other_media:{name}",), TRANSFORMER, slow=True) for name in ("music", "shape", "segments")),
    Case(("diffusion:edit", "flux"), ROTARY),
    Case(("diffusion:edit", "qwen-image"), ROTARY),
    Case(("diffusion:masked", "sdxl"), UNET),
    Case(("diffusion:inpainting_model",), UNET),
    Case(("diffusion:overridden",), UNET),
    Case(("diffusion:beside_a_dying_model",), ROTARY),
    Case(("diffusion:controlled", "sdxl"), UNET),
    Case(("diffusion:controlled", "flux"), UNET),
    *(Case(("text:encode", name), TRANSFORMER) for name in ("clip-l", "clip-l and clip-g", "t5 and clip-l")),
    Case(("text:encode", "umt5"), {"linear", "attention"}),
    *(Case(("text:encode", name), TRANSFORMER) for name in ("qwen3", "gemma3")),
    *(Case(("text:encode", name), TRANSFORMER, slow=True) for name in ("qwen2.5-vl", "qwen3-vl", "gemma2")),
    Case(("text:encode_with_changed_layers",), TRANSFORMER),
    Case(("text:generate_with_changed_layers",), ROTARY, slow=True),
    Case(("text:see", "clip_vision_model", "gelu"), UNET, slow=True),
    Case(("text:see", "siglip_vision_model", "gelu_pytorch_tanh"), UNET, slow=True),
    Case(("pixels:round_trip", "sd", 1, 32, 48), VAE),
    Case(("pixels:round_trip", "flux2", 1, 32, 48), VAE),
    Case(("pixels:round_trip", "wan", 5, 32, 48), VAE),
    Case(("pixels:round_trip", "wan2.2", 5, 32, 48), VAE, slow=True),
    Case(("pixels:round_trip", "ltxv", 9, 64, 96), VAE, slow=True),
    Case(("pixels:sized", 512, 832), VAE, slow=True),
    Case(("pixels:tiled", "sd", 4, 6), VAE),
    Case(("pixels:tiled", "wan", 3, 4, 6), VAE, slow=True),
    Case(("pixels:tiled", "wan2.2", 3, 2, 4), VAE, slow=True),
    Case(("pixels:tiled", "ltxv", 3, 2, 4), VAE, slow=True),
    Case(("pixels:upscale",), {"convolution"}),
]


def settings(much_used=False):
    return [FP32, *(TIERS if EVERYTHING else ["baseline"] if much_used else [])]


@pytest.fixture(scope="module")
def run():
    """Runs a scene on the reference and on a setting, which is a tier followed by ComfyUI's flags."""
    with ExitStack() as stack:
        side = functools.cache(lambda setting: stack.enter_context(Side(*setting.split())))
        reference = functools.cache(side("").begin)

        def both(setting, scene, kinds):
            expected, actual = reference(*scene), side(setting).begin(*scene).result()
            assert kinds <= set(actual.launched)
            assert not expected.result().launched
            return actual, expected.result()

        yield both


def rms(array):
    return numpy.sqrt(numpy.mean(array**2))


def assert_agree(setting, actual, expected):
    """Returns the largest relative error."""
    narrow = [NARROW_ROUNDINGS * torch.finfo(dtype).eps for dtype in actual.dtypes if setting != FP32]
    bound, errors = max([FP32_ERROR, *narrow]), []
    for result, reference in zip(actual.arrays, expected.arrays, strict=True):
        assert result.shape == reference.shape
        error = (result - reference) / rms(reference)
        assert rms(error) <= bound
        assert abs(error).max() <= 10 * bound
        errors.append(rms(error))
    return max(errors)


def _param(*values, slow):
    return pytest.param(*values, marks=[pytest.mark.slow] * slow)


def _name(value):
    return " ".join(map(str, value.scene)) if isinstance(value, Case) else value


@pytest.mark.parametrize(
    ("case", "setting"),
    [_param(case, setting, slow=case.slow) for case in CASES for setting in settings(case.much_used)],
    ids=_name,
)
def test_model(run, case, setting):
    assert_agree(setting, *run(setting, case.scene, case.kinds))


def replayed_share(outcome):
    return outcome.replayed / sum(outcome.launched.values())


@pytest.mark.parametrize(
    ("setting", "scene"),
    [
        *(_param(FP32, ("diffusion:text_to_image", name, 5), slow=name in ("flux2", "krea2")) for name in REPLAYED),
        *(("baseline", ("diffusion:text_to_image", name, 5)) for name in ("sdxl", "flux", "wan")),
        (FP32, ("diffusion:controlled", "sdxl", 5, True)),
        *((FP32, ("replay:controlled", kind)) for kind in CONTROLS),
        *((FP32, ("replay:patched", patch)) for patch in ("FreeU_V2", "PerturbedAttentionGuidance", "uni_pc", "log")),
        (FP32, ("replay:in_a_worker_thread",)),
        (FP32, ("diffusion:streamed", "sdxl")),
        (FP32, ("diffusion:streamed", "flux")),
    ],
    ids=str,
)
def test_all_steps_but_the_first_one_or_two_are_replayed(run, setting, scene):
    actual, expected = run(setting, scene, TRANSFORMER - {"linear"})
    assert_agree(setting, actual, expected)
    assert not actual.not_replayed and 0.35 < replayed_share(actual) < 0.85


@pytest.mark.parametrize(("sides", "offloaded"), [(1, False), (2, False), (2, True)])
def test_replay_follows_scheduled_loras(run, sides, offloaded):
    """On one side of CFG only, ComfyUI patches the weights anew before each call."""
    actual, expected = run(FP32, ("diffusion:hooked", sides, offloaded), UNET)
    assert_agree(FP32, actual, expected)
    assert bool(actual.replayed) == (sides == 2) and "the model changes" in actual.not_replayed["UNetModel"]
    plain = run(FP32, ("diffusion:text_to_image", "sdxl", 5), UNET)[1]
    assert rms(plain.arrays[1] - expected.arrays[1]) > 0.1 * rms(plain.arrays[1])


@pytest.mark.parametrize(
    ("architecture", "kind", "control"),
    [
        ("sdxl", "EasyCache", "union"),
        ("flux", "EasyCache", None),
        ("zimage", "EasyCache", None),
        ("wan", "LazyCache", None),
    ],
)
def test_the_steps_that_a_cache_does_not_skip_are_replayed(run, architecture, kind, control):
    actual, expected = run(FP32, ("replay:step_cache", architecture, kind, 3.0, control), TRANSFORMER)
    assert_agree(FP32, actual, expected)
    assert not actual.not_replayed and replayed_share(actual) > 0.35
    all_steps = run(FP32, ("replay:step_cache", architecture, kind, 0.0, control), TRANSFORMER)[0]
    assert actual.launched["attention"] < all_steps.launched["attention"]


@pytest.mark.parametrize("patch", ["HyperTile", "PatchModelAddDownscale", "SelfAttentionGuidance"])
def test_a_core_patch_with_a_state_is_not_replayed(run, patch):
    actual, expected = run(FP32, ("replay:patched", patch), UNET)
    assert_agree(FP32, actual, expected)
    assert actual.not_replayed["UNetModel"]


@pytest.mark.parametrize("how", ["bypass_lora", "global_hook", "function_mode", "cpu_scalar", "edited_source", "data"])
def test_replay_follows_what_a_node_changes_in_mid_run(run, how):
    actual, expected = run(FP32, ("replay:meddled", how), UNET)
    assert_agree(FP32, actual, expected)
    assert actual.replayed and "models.meddling runs" in actual.not_replayed["UNetModel"]
    plain = run(FP32, ("replay:meddled", "nothing"), UNET)[1]
    assert rms(plain.arrays[1] - expected.arrays[1]) > 100 * FP32_ERROR * rms(plain.arrays[1])


@pytest.mark.slow
def test_a_network_that_writes_to_its_input_is_not_replayed(run):
    actual, expected = run(FP32, ("replay:controlled_hunyuan_dit",), TRANSFORMER)
    assert_agree(FP32, actual, expected)
    assert not actual.replayed
    assert actual.not_replayed == dict.fromkeys(("HunYuanControlNet", "HunYuanDiT"), "it writes to its input")


def test_a_custom_sampler_is_not_replayed(run):
    actual, expected = run(FP32, ("replay:custom_sampler",), UNET)
    assert_agree(FP32, actual, expected)
    assert not actual.replayed and actual.not_replayed == {"UNetModel": "models.meddling runs between its steps"}


@pytest.mark.parametrize("architecture", ["sdxl", "flux"])  # many samplers have a branch for flow models
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sampler(run, sampler, architecture):
    scene = ("diffusion:sampled", architecture, sampler, EVERYTHING)
    assert_agree(FP32, *run(FP32, scene, {"elementwise"}))


def test_the_samplers_that_a_later_release_adds(run):
    """Euler stands in where there are none."""
    assert_agree(FP32, *run(FP32, ("diffusion:sampled_by_all_but", *SAMPLERS[1:]), {"elementwise"}))


@pytest.mark.parametrize(
    ("method", "form", "kind"),
    [("taesd", "SD15", "convolution"), ("rgb", "SDXL", "linear"), ("rgb", "Wan21", "linear")],
)
def test_preview(run, method, form, kind):
    (actual,), (expected,) = (side.arrays for side in run(FP32, ("pixels:preview", method, form), {kind}))
    assert expected.std() > 10
    assert abs(actual - expected).max() <= 1


@pytest.mark.parametrize(
    ("name", "sampling", "setting"),
    [
        *(_param("qwen3", "on", setting, slow=setting != FP32) for setting in settings(much_used=True)),
        ("qwen3-fp8", "off", FP32),
        *(_param(name, "off", each, slow=True) for name in ("qwen3-vl", "gemma2", "gemma3") for each in settings()),
    ],
)
def test_text_generation(run, name, sampling, setting):
    actual, expected = run(setting, ("text:generate", name, sampling, setting != FP32), ROTARY)
    assert actual.arrays[0].tolist() == expected.arrays[0].tolist()
    assert_agree(setting, actual, expected)


@pytest.mark.parametrize("setting", settings())
@pytest.mark.parametrize(
    "scene", [("diffusion:sized", "sdxl"), ("diffusion:sized", "flux"), *[("pixels:sized",)] * EVERYTHING], ids=" ".join
)
@pytest.mark.slow
def test_512x832_is_as_right_as_512x512(run, scene, setting):
    square, tall = (assert_agree(setting, *run(setting, (*scene, 512, height), {"attention"})) for height in (512, 832))
    assert tall <= 1.5 * square


@pytest.mark.parametrize("tier", TIERS if EVERYTHING else ["baseline", _param("matrix", slow=True)])
@pytest.mark.parametrize("scene", ["diffusion:zimage_past_fp16", "pixels:sdxl_vae_past_fp16"])
def test_activations_past_65504_on_a_card_without_bf16(run, scene, tier):
    """The baseline has no 16-bit arithmetic at all, and lavapipe's matrix cores take fp16 alone."""
    assert_agree(tier, *run(tier, (scene,), {"norm"}))


@pytest.mark.parametrize(("architecture", "bypass"), [("sdxl", False), _param("flux", True, slow=True)])
def test_training_a_lora(run, architecture, bypass):
    """Under SGD a LoRA's change is the sum of its gradients."""
    actual, expected = run(FP32, ("training:train", architecture, bypass), {"attention", "linear", "reduction"})
    assert_agree(FP32, actual, expected)
    assert actual.replayed and not actual.not_replayed


@pytest.mark.slow
def test_training_with_the_default_optimiser(run):
    assert_agree(FP32, *run(FP32, ("training:train_with_adamw",), {"attention", "linear", "reduction"}))


def test_replayed_training_follows_each_batch(run):
    actual, expected = run(FP32, ("training:train_on_a_data_set",), {"attention", "linear", "reduction"})
    assert_agree(FP32, actual, expected)
    assert not actual.not_replayed and replayed_share(actual) > 0.5


@pytest.mark.slow
def test_training_in_fp16_keeps_small_gradients(run):
    actual, expected = run("baseline", ("training:train_in_the_models_type",), {"attention", "linear", "reduction"})
    assert torch.float16 in actual.dtypes
    assert_agree("baseline", actual, expected)
