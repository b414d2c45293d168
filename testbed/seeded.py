"""Real architectures with seeded weights, for benchmarks and tests. ComfyUI must be importable before a call.

Weights preserve variance, so activations stay in a trained model's range, and no layer is zero. Each is a window on
one stream of normal numbers, placed by its name. A model of 12 billion weights therefore takes seconds to make and
little memory, and is the same in every process. Windows overlap: never write to one in place.

    python -m testbed.seeded [--tiny] FOLDER ARCHITECTURE...     writes FOLDER/ARCHITECTURE.safetensors
"""

import argparse
import functools
import json
import math
import os
import re
import subprocess
import sys
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from testbed.architectures import ARCHITECTURES

PERIOD = 4_194_301  # a prime, so that no two rows of a weight start at the same place
ALIGNMENT = 64
SPREAD = 0.05  # of biases, and of a norm's gain around 1
LORA_TARGET = re.compile(r"model\.(diffusion_model\..*\.(?:to_[qv]|qkv|proj|linear[12]))\.weight")

Weights = dict[str, torch.Tensor]


def weights(like: Mapping[str, torch.Tensor], dtype: torch.dtype | None = None, seed: int = 0) -> Weights:
    """Seeded tensors with the names and shapes of `like`, and its dtypes unless one is given."""
    stream = torch.randn(PERIOD, generator=torch.Generator().manual_seed(seed))
    groups: dict[tuple[float, float, torch.dtype], list[str]] = {}
    for name, tensor in like.items():
        groups.setdefault((*_distribution(name, tensor), dtype or tensor.dtype), []).append(name)
    made = {}
    for (mean, deviation, stored_as), names in groups.items():
        longest = max(like[name].numel() for name in names)
        pool = (stream * deviation + mean).to(stored_as).repeat(1 + math.ceil(longest / PERIOD))
        for name in names:
            start = zlib.crc32(name.encode()) % PERIOD // ALIGNMENT * ALIGNMENT
            made[name] = pool[start : start + like[name].numel()].view(like[name].shape)
    return made


def _distribution(name: str, tensor: torch.Tensor) -> tuple[float, float]:
    role = name.rpartition(".")[2]
    if role == "weight" and tensor.ndim > 1:
        return 0.0, math.prod(tensor.shape[1:]) ** -0.5
    return (1.0 if role in ("weight", "gamma") else 0.0), SPREAD


def fill(module: torch.nn.Module, seed: int = 0) -> None:
    """Gives a module on the CPU seeded parameters, in the dtypes that it has."""
    parameters = dict(module.named_parameters())
    for name, tensor in weights(parameters, seed=seed).items():
        parameters[name].data = tensor


def _model_config(architecture: str, tiny: bool) -> Any:
    import comfy.supported_models

    description = ARCHITECTURES[architecture]
    return getattr(comfy.supported_models, description.name)(description.config | (description.tiny if tiny else {}))


def diffusion_model(architecture: str, tiny: bool = False) -> Any:
    """A ModelPatcher, in the dtype that ComfyUI's loader would choose."""
    import comfy.model_management as management
    import comfy.model_patcher

    config = _model_config(architecture, tiny)
    device, supported = management.get_torch_device(), config.supported_inference_dtypes
    dtype = management.unet_dtype(device, supported_dtypes=supported)
    config.set_inference_dtype(dtype, management.unet_manual_cast(dtype, device, supported))
    model = config.get_model({})
    fill(model.diffusion_model)
    if architecture == "h3":  # a buffer that its files bring
        frequencies = model.diffusion_model.rope.inv_freq
        frequencies.copy_(torch.logspace(0, -4, len(frequencies)))
    return comfy.model_patcher.ModelPatcher(model, device, management.unet_offload_device())


def conditioning(architecture: str, tokens: int, tiny: bool = False, seed: int = 0) -> list[list[Any]]:
    """What a text encoder would have returned."""
    description = ARCHITECTURES[architecture]
    width = (tiny and description.tiny_text_width) or description.text_width
    generator = torch.Generator().manual_seed(seed)
    pooled = {"pooled_output": torch.randn(1, description.pooled_width, generator=generator)}
    return [[torch.randn(1, tokens, width, generator=generator), pooled if architecture != "zimage" else {}]]


def empty_latent(architecture: str, width: int, height: int, frames: int = 1, batch: int = 1) -> Any:
    """As the model's own node makes it. For a video with sound, it is a nested tensor of both."""
    from comfy.nested_tensor import NestedTensor

    if architecture == "h3":
        from comfy_extras.nodes_minimax_h3 import EmptyMiniMaxH3LatentAV

        return EmptyMiniMaxH3LatentAV.execute(width, height, frames).args[0]["samples"]
    form = _model_config(architecture, tiny=True).latent_format
    space, time = form.spacial_downscale_ratio, form.temporal_downscale_ratio
    length = [(frames - 1) // time + 1] if form.latent_dimensions == 3 else []
    latent = torch.zeros(batch, form.latent_channels, *length, height // space, width // space)
    return NestedTensor((latent, torch.zeros(batch, 8, frames, 16))) if architecture == "ltx2" else latent


def vae_weights(architecture: str, tiny: bool = False) -> Weights:
    """The state dict of the VAE that goes with an architecture."""
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
    from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE
    from comfy.ldm.models.autoencoder import AutoencoderKL
    from comfy.ldm.wan.vae import WanVAE

    if architecture in ("h3", "ltx2"):  # always at full size, and for LTX the last layout that ComfyUI has built in
        made = weights((MiniMaxH3VideoVAE() if architecture == "h3" else VideoVAE(2)).state_dict(), torch.float16)
        return made | {name: made[name] + 1 for name in made if "std" in name}
    if architecture in ("wan", "wan22-i2v", "krea2"):
        network = WanVAE(dim=16 if tiny else 96, z_dim=16, temperal_downsample=[False, True, True])
        return weights(network.state_dict(), torch.float16)
    channels = ARCHITECTURES[architecture].config["in_channels"]
    encoder = {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128}
    encoder |= {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
    decoder = encoder | {"ch": 32 if tiny else 128}  # ComfyUI detects this width, but not the encoder's
    shapes = AutoencoderKL(ddconfig=encoder, decoder_ddconfig=decoder, embed_dim=channels).state_dict()
    return weights({k: v for k, v in shapes.items() if channels == 4 or "quant_conv" not in k}, torch.float16)


def checkpoint(architecture: str, tiny: bool = False) -> Weights:
    """SD 1.5, SDXL or Flux in one fp16 file's layout: diffusion model, VAE and CLIP. Flux has no T5."""
    import comfy.sd1_clip

    config = _model_config(architecture, tiny)
    config.set_inference_dtype(torch.float16, None)
    unet = weights(config.get_model({}).diffusion_model.state_dict())
    if architecture == "flux":
        unet = {name.replace("_norm.weight", "_norm.scale"): tensor for name, tensor in unet.items()}  # as published
    encoder = comfy.sd1_clip.SD1ClipModel if architecture == "flux" else config.clip_target().clip
    clip = weights(encoder(dtype=torch.float16).state_dict(), torch.float16)
    return (
        config.process_unet_state_dict_for_saving(unet)
        | {f"first_stage_model.{name}": tensor for name, tensor in vae_weights(architecture, tiny).items()}
        | config.process_clip_state_dict_for_saving(clip)
    )


def checkpoint_without_text_encoder(architecture: str, dtype: torch.dtype, tiny: bool = False) -> Weights:
    """The diffusion model in `dtype`, and the VAE."""
    config = _model_config(architecture, tiny)
    config.set_inference_dtype(dtype, torch.bfloat16)
    unet = weights(config.get_model({}).diffusion_model.state_dict())
    vae = {f"vae.{name}": tensor for name, tensor in vae_weights(architecture, tiny).items()}
    return config.process_unet_state_dict_for_saving(unet) | vae


def save(tensors: Weights, path: Path) -> None:
    """Writes fp8 as it is and other floats as fp16. The safetensors package refuses tensors that overlap in memory."""
    floats = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor.is_floating_point()}
    tensors = {name: tensor if tensor.itemsize == 1 else tensor.half() for name, tensor in floats.items()}
    entries, end = {}, 0
    for name, tensor in tensors.items():
        dtype = "F8_E4M3" if tensor.itemsize == 1 else "F16"
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    with partial.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
    partial.replace(path)


def write_checkpoints(models: Path, *architectures: str, tiny: bool = False) -> None:
    """Fills a models folder. Child processes do it, so the caller need not import ComfyUI."""
    command = [sys.executable, "-m", "testbed.seeded", *["--tiny"] * tiny, str(models / "checkpoints")]
    run = functools.partial(subprocess.run, check=True, cwd=Path(__file__).parents[1])
    with ThreadPoolExecutor() as pool:
        list(pool.map(run, ([*command, architecture] for architecture in architectures)))


def write_lora(checkpoint: Path, path: Path, rank: int = 8, seed: int = 0) -> None:
    """A LoRA for the attention layers of a checkpoint's diffusion model."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    with safe_open(checkpoint, "pt") as file:
        for match in filter(None, map(LORA_TARGET.fullmatch, file.keys())):
            rows, columns = file.get_slice(match[0]).get_shape()
            tensors[f"{match[1]}.lora_up.weight"] = torch.randn(rows, rank, generator=generator) * 0.3 / rank**0.5
            tensors[f"{match[1]}.lora_down.weight"] = torch.randn(rank, columns, generator=generator) / columns**0.5
    save(tensors, path)


def import_stock_comfyui(*flags: str) -> None:
    """Makes the unpatched ComfyUI at COMFYUI_PATH importable, configured by its command-line flags."""
    sys.path.insert(0, os.environ["COMFYUI_PATH"])
    sys.argv[1:] = flags
    import comfy.options

    comfy.options.enable_args_parsing()


def main() -> None:
    makers = {name: functools.partial(checkpoint, name) for name in ("sd15", "sdxl", "flux")} | {
        "flux-fp8": functools.partial(checkpoint_without_text_encoder, "flux", torch.float8_e4m3fn),
        "wan": functools.partial(checkpoint_without_text_encoder, "wan", torch.float16),
    }
    parser = argparse.ArgumentParser(description="Writes checkpoints with seeded weights.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("architectures", nargs="+", choices=makers)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    import_stock_comfyui("--cpu")
    for architecture in options.architectures:
        save(makers[architecture](options.tiny), options.folder / f"{architecture}.safetensors")


if __name__ == "__main__":
    main()
