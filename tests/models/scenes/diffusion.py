"""Diffusion models under ComfyUI's sampler."""

import dataclasses
import functools
import gc
from contextlib import nullcontext
from unittest import mock

import comfy.hooks
import comfy.ldm.chroma.model
import comfy.model_management as management
import comfy.sample
import comfy.samplers
import node_helpers
import torch
from comfy.k_diffusion.sampling import BrownianTreeNoiseSampler
from comfy.ldm.flux.layers import timestep_embedding
from comfy.patcher_extension import WrappersMP

from benchmarks import tasks
from models.scenes import noise, picture
from testbed import low_bit_models, seeded
from testbed.architectures import ARCHITECTURES

# Chroma takes sines of up to 343,000, where one unit in the last place of a frequency moves the model's result by 5e-4.
# No two devices agree on that, so both sides take this table from the CPU. The other models compute it on the device.
comfy.ldm.chroma.model.timestep_embedding = lambda t, size: timestep_embedding(t.cpu(), size).to(t.device)

TOKENS = 16
PADDED = ("ltxv", "qwen-image")  # their prompts come with a mask
VIDEOS = {"wan": 2, "ltxv": 2}  # latent frames
SMALLER = {"sdxl": {"model_channels": 64}}  # SD 1.5 keeps the widths, whose heads of 40 are its own


@functools.cache
def _model(architecture, **changes):
    described = ARCHITECTURES[architecture]
    tiny = described.tiny | SMALLER.get(architecture, {}) | changes
    with mock.patch.dict(ARCHITECTURES, {architecture: dataclasses.replace(described, tiny=tiny)}):
        model = seeded.diffusion_model(architecture, tiny=True)
    if architecture == "sd3":
        table = model.model.diffusion_model.pos_embed  # a buffer, so it is not seeded yet
        table.copy_(noise(*table.shape))
    return model


def _latent(model, size=(8, 12), frames=1):
    form = model.get_model_object("latent_format")
    return noise(1, form.latent_channels, *[frames] * (form.latent_dimensions == 3), *size)


def _prompts(architecture, **extras):
    prompts = (seeded.conditioning(architecture, TOKENS, tiny=True, seed=seed) for seed in (1, 2))
    return [node_helpers.conditioning_set_values(prompt, extras) for prompt in prompts]


def _sample(model, latent, prompts, sampler="euler", steps=2, cfg=2.0, **options):
    """The result, and what the model's last answer changed: the noise that both sides share is not in that."""
    changes = []

    def watch(arguments):
        changes.append(arguments["denoised"] - arguments["input"])
        return arguments["denoised"]

    watched = model.clone()
    watched.set_model_sampler_post_cfg_function(watch)
    settings = (steps, cfg, sampler, "simple", *prompts, latent)
    result = comfy.sample.sample(
        watched, comfy.sample.prepare_noise(latent, 2), *settings, seed=3, disable_pbar=True, **options
    )
    return [*(result.unbind() if result.is_nested else [result]), changes[-1]]


def text_to_image(architecture, steps=2):
    model = _model(architecture)
    extras = {"attention_mask": (torch.arange(TOKENS) < 11).long()[None]} if architecture in PADDED else {}
    return _sample(
        model, _latent(model, frames=VIDEOS.get(architecture, 1)), _prompts(architecture, **extras), steps=steps
    )


def edit(architecture):
    """With a reference picture of another size, and a latent that needs padding."""
    model = _model(architecture)
    prompts = _prompts(architecture, reference_latents=[_latent(model, (4, 6))], reference_latents_method="index")
    return _sample(model, _latent(model, (7, 9)), prompts, steps=1)


def sized(architecture, width, height):
    model = _model(architecture)
    return _sample(model, _latent(model, (height // 8, width // 8)), _prompts(architecture), steps=1, cfg=1.0)


def _mask(size=(64, 96)):
    return (noise(1, 1, *size) + torch.linspace(-4, 4, size[1])).clamp(0, 1)


def masked(architecture):
    """Inpainting with an ordinary model, under a prompt that is itself limited by a mask."""
    model = _model(architecture)
    positive, negative = _prompts(architecture)
    regional = node_helpers.conditioning_set_values(negative, {"mask": _mask()[0], "set_area_to_bounds": True})
    return _sample(model, _latent(model), (positive + regional, negative), noise_mask=_mask(), denoise=0.8)


def inpainting_model():
    model = _model("sdxl", in_channels=9)
    model.model.set_inpaint()
    prompts = _prompts("sdxl", concat_latent_image=noise(1, 4, 8, 12, seed=4), concat_mask=_mask())
    return _sample(model, _latent(model), prompts, noise_mask=_mask())


def controlled(architecture, steps=2, twice=False):
    model = _model(architecture).clone()
    if twice:
        model.set_model_unet_function_wrapper(_call_twice)
    control = tasks.controlnet(model)
    control.set_cond_hint(picture(1, 50, 70).movedim(-1, 1), strength=0.8)
    return _sample(model, _latent(model), _prompts(architecture, control=control), steps=steps)


def _call_twice(apply_model, call):
    """The first call uses the ControlNet's residuals up."""
    first, second = (apply_model(call["input"], call["timestep"], **call["c"]) for _ in range(2))
    return (first + second) / 2


def streamed(architecture):
    """With nearly all weights left in RAM."""
    model = (
        low_bit_models.diffusion_model(architecture, "fp8", tiny=True)
        if architecture == "flux"
        else _model(architecture)
    )
    with mock.patch.object(management, "vram_state", management.VRAMState.NO_VRAM):
        results = _sample(model, _latent(model), _prompts(architecture), steps=5, cfg=1.0)
    assert sum(weight.is_cpu for weight in model.model.parameters()) > 20
    return results


def hooked(sides, offloaded):
    """A LoRA that changes its strength after the third step, on one prompt or on both."""
    model, layer = _model("sdxl").clone(), "diffusion_model.out.2"
    bias = model.get_model_object(f"{layer}.bias")
    bias.data = bias.clone()  # hooks write in place
    hooks = comfy.hooks.create_hook_lora({f"{layer}.diff_b": noise(4)}, 1.0, 0)
    schedule = comfy.hooks.HookKeyframeGroup()
    for strength, start in ((1.0, 0.0), (-1.0, 0.5)):
        schedule.add(comfy.hooks.HookKeyframe(strength, start))
    hooks.set_keyframes_on_hooks(schedule)
    prompts = _prompts("sdxl")
    prompts[:sides] = [comfy.hooks.set_hooks_for_conditioning(prompt, hooks) for prompt in prompts[:sides]]
    with mock.patch.object(management, "vram_state", management.VRAMState.NO_VRAM) if offloaded else nullcontext():
        return _sample(model, _latent(model), prompts, steps=5)


def overridden():
    """A node's own attention, which calls ComfyUI's with a scale."""
    model, calls = _model("sdxl").clone(), []

    def attend(stock, *args, **kwargs):
        calls.append(stock(*args, **kwargs) - stock(*args, **kwargs, scale=0.5))
        return calls[-1]

    model.model_options["transformer_options"]["optimized_attention_override"] = attend
    return [*_sample(model, _latent(model), _prompts("sdxl"), steps=1), calls[0]]


def _stand_in(_, x, timestep, context, *args, **kwargs):
    """Costs a few launches where the network would cost hundreds, and still answers to all that a sampler gives it."""
    shift = context[:, 0, 0] / 4 + timestep / (1 + timestep)
    return (x + x.roll(1, -1) + shift.view(-1, 1, 1, 1)).tanh()


def sampled(architecture, sampler, whole_network):
    model = _model(architecture).clone()
    if not whole_network:
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, _stand_in)
    read = BrownianTreeNoiseSampler.__call__

    # A Brownian path moves by the square root of a change in time, so the last bit of a sigma would become 7e-4.
    def read_coarsely(self, *sigmas):
        return read(self, *(sigma.half().float() for sigma in sigmas))

    with mock.patch.object(BrownianTreeNoiseSampler, "__call__", read_coarsely):
        return _sample(model, _latent(model), _prompts(architecture), sampler, steps=5)


def sampled_by_all_but(*samplers):
    others = [name for name in comfy.samplers.KSampler.SAMPLERS if name not in samplers]
    return [result for name in others for result in sampled("sdxl", name, False)]


def zimage_past_fp16():
    """Real Z-Image's feed-forward layers give more than fp16 holds, and the norm after them takes it back."""
    model = _model("zimage", allow_fp16=True, n_layers=2)
    peaks = []
    for layer in model.model.diffusion_model.layers:
        layer.feed_forward.w2.weight.data = layer.feed_forward.w2.weight * 2.0**17
        layer.feed_forward.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max().item()))
    results = _sample(model, _latent(model), _prompts("zimage"))
    assert 65504 < min(peaks[-2:]) < float("inf")
    return results


def beside_a_dying_model():
    """An error's traceback can leave a loaded model to the garbage collector, which runs at any moment."""
    device = management.get_torch_device()
    stock, dying = management.get_free_memory, [_model.__wrapped__("flux")]
    management.load_models_gpu([_model("flux")])
    management.load_models_gpu(dying)
    dying.append(dying)

    def collecting(*args, **kwargs):
        if gc.isenabled() and device.type == "vk":
            gc.collect()
        return stock(*args, **kwargs)

    with mock.patch.object(management, "get_free_memory", collecting):
        del dying
        management.free_memory(0, device)
    assert gc.isenabled()
    return text_to_image("flux")
