"""Builds a workload's seeded model in ComfyUI, and runs it as the node would. ComfyUI must be importable by then."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks import encoders, upscaler
from benchmarks.workloads import Workload
from testbed import low_bit_models, seeded

LORA_RANK = 32
LORA_STRENGTH = 0.1  # the change to each weight, as a share of its size

Run = Callable[[Workload, int, Callable[..., None]], torch.Tensor]
"""Takes the sizes, a number of steps, and what to call after each step."""


class Task(NamedTuple):
    patchers: list[Any]
    dtype: torch.dtype
    run: Run


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def _picture(sizes: Workload) -> torch.Tensor:
    """With its channels last in memory, as every picture in ComfyUI has them."""
    return _noise(sizes.batch, sizes.height, sizes.width, 3).sigmoid().movedim(-1, 1)


def _repeating(make_input: Callable[[Workload], Any], compute: Callable[[Any], torch.Tensor]) -> Run:
    def run(sizes: Workload, steps: int, after_step: Callable[..., None]) -> torch.Tensor:
        source = make_input(sizes)
        for _ in range(steps):
            result = compute(source)
            after_step()
        return result

    return run


def controlnet(model: Any) -> Any:
    """A ControlNet of the model's own size, for a UNet or for Flux."""
    import comfy.controlnet
    import comfy.ops

    config = model.model.model_config.unet_config | {"operations": comfy.ops.disable_weight_init}
    if config.get("image_model") == "flux":
        network = comfy.ldm.flux.controlnet.ControlNetFlux(**config)
    else:
        network = comfy.cldm.cldm.ControlNet(**config, hint_channels=3)
    seeded.fill(network, seed=1)
    return comfy.controlnet.ControlNet(network, load_device=model.load_device)


def _with_lora(model: Any, seed: int) -> Any:
    """On every linear layer of the model's blocks."""
    import comfy.sd

    shapes = {}
    for path, layer in model.model.named_modules():
        if hasattr(layer, "in_features") and any(part in path for part in ("blocks.", "layers.")):
            shapes[f"{path}.lora_up.weight"] = torch.empty(layer.out_features, LORA_RANK, device="meta")
            shapes[f"{path}.lora_down.weight"] = torch.empty(LORA_RANK, layer.in_features, device="meta")
    lora = seeded.weights(shapes, torch.float16, seed)
    patched, _ = comfy.sd.load_lora_for_models(model, None, lora, LORA_STRENGTH, 0)
    assert 2 * len(patched.patches) == len(shapes) > 0
    return patched


def sample(workload: Workload) -> Task:
    import comfy.sample

    if workload.weights:
        model = low_bit_models.diffusion_model(workload.architecture, workload.weights, workload.tiny)
    else:
        model = seeded.diffusion_model(workload.architecture, workload.tiny)
    for number in range(workload.loras):
        model = _with_lora(model, seed=1 + number)
    if workload.sage and (sage := comfy.ldm.modules.attention.get_attention_function("sage", None)):
        options = model.model_options["transformer_options"]
        options["optimized_attention_override"] = lambda _, *args, **kwargs: sage(*args, **kwargs)
    control = controlnet(model) if workload.controlnet else None

    def run(sizes: Workload, steps: int, after_step: Callable[..., None]) -> torch.Tensor:
        latent = seeded.empty_latent(sizes.architecture, sizes.width, sizes.height, sizes.frames, sizes.batch)
        prompts = [seeded.conditioning(sizes.architecture, sizes.tokens, sizes.tiny, seed) for seed in (1, 2)]
        if control:
            control.set_cond_hint(_picture(sizes))
            for ((_, extras),) in prompts:
                extras["control"] = control
        settings = (comfy.sample.prepare_noise(latent, 1), steps, sizes.cfg, "euler", "simple")
        result = comfy.sample.sample(model, *settings, *prompts, latent, callback=after_step, disable_pbar=True, seed=1)
        return torch.cat([part.flatten() for part in result.unbind()]) if result.is_nested else result

    return Task([model, *(control.get_models() if control else [])], model.model_dtype(), run)


def decode(workload: Workload) -> Task:
    import comfy.sd

    vae = comfy.sd.VAE(seeded.vae_weights(workload.architecture, workload.tiny))

    def latent(sizes: Workload) -> torch.Tensor:
        empty = seeded.empty_latent(sizes.architecture, sizes.width, sizes.height, sizes.frames, sizes.batch)
        return _noise(*(empty.unbind()[0] if empty.is_nested else empty).shape)

    run = _repeating(latent, vae.decode)
    return Task([vae.patcher], vae.vae_dtype, run)


def encode(workload: Workload) -> Task:
    """SDXL's CLIP-L and CLIP-G, or Flux's T5-XXL and CLIP-L. ComfyUI computes them in fp32 from fp16 weights."""
    from comfy import sdxl_clip
    from comfy.text_encoders import flux

    model, tokenizer = {
        "sdxl": (sdxl_clip.SDXLClipModel, sdxl_clip.SDXLTokenizer),
        "flux": (flux.flux_clip(), flux.FluxTokenizer),
    }[workload.architecture]
    shrunk = {"clip_l": encoders.CLIP, "clip_g": encoders.CLIP, "t5xxl": encoders.T5} if workload.tiny else {}
    options = {f"{name}_model_config": config for name, config in shrunk.items()}
    clip = encoders.text_encoder(model, tokenizer, dtype=torch.float16, **options)

    def prompt(sizes: Workload) -> Any:
        words = itertools.cycle(["red", "house", "on", "the", "sea"])  # a token each
        return clip.tokenize(" ".join(itertools.islice(words, sizes.tokens - 2)))

    return Task([clip.patcher], torch.float32, _repeating(prompt, clip.encode_from_tokens))


def upscale(workload: Workload) -> Task:
    """In fp32 and in tiles, as the node does."""
    import comfy.model_management as management
    import comfy.model_patcher
    import comfy.utils

    network, device = upscaler.Upscaler(blocks=1 if workload.tiny else 23), management.get_torch_device()
    seeded.fill(network)

    def compute(picture: torch.Tensor) -> torch.Tensor:
        return comfy.utils.tiled_scale(picture.to(device), network, 512, 512, 32, upscale_amount=upscaler.SCALE)

    patcher = comfy.model_patcher.ModelPatcher(network, device, management.unet_offload_device())
    return Task([patcher], torch.float32, _repeating(_picture, compute))


TASKS = {task.__name__: task for task in (sample, decode, encode, upscale)}
