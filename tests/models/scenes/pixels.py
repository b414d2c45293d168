"""VAEs, previews and upscalers."""

import functools
import json
from unittest import mock

import comfy.latent_formats
import comfy.model_management as management
import comfy.sd
import comfy.utils
import latent_preview
import numpy
import torch
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.wan import vae2_2
from comfy.taesd.taesd import TAESD
from comfy_extras import nodes_upscale_model
from spandrel.architectures.ESRGAN import ESRGAN

from models.scenes import centred, noise, picture
from testbed import seeded


@functools.cache
def _image_vae(channels=4, scaled=(), **options):
    """The layer whose name is `scaled` gives 2^17 times as much."""
    shape = {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 32}
    shape |= {"ch_mult": [1, 1, 1, 2], "num_res_blocks": 0, "attn_resolutions": [], **options}
    config = {"ddconfig": shape | {"num_res_blocks": 1}, "decoder_ddconfig": shape, "embed_dim": channels}
    weights = seeded.weights(AutoencoderKL(**config).state_dict(), torch.float32)
    for name, tensor in weights.items():
        if name.startswith(scaled):
            weights[name] = tensor * 2.0**17
        elif name == "bn.running_var":
            weights[name] = tensor + 1
    vae = comfy.sd.VAE(weights, config={"params": config})
    vae.latent_channels = channels
    return vae


def _wan22():
    narrow = functools.partial(vae2_2.WanVAE, dec_dim=16)
    weights = seeded.weights(narrow(dim=16, z_dim=48, temperal_downsample=[False, True, True]).state_dict())
    with mock.patch.object(vae2_2, "WanVAE", lambda **given: narrow(**given | {"dim": 16})):
        return comfy.sd.VAE(weights)


def _ltxv():
    config = VideoVAE.get_default_config(None, 2) | {"encoder_base_channels": 16, "decoder_base_channels": 16}
    for _, options in (*config["encoder_blocks"], *config["decoder_blocks"]):
        if "num_layers" in options:
            options["num_layers"] = 1
    weights = seeded.weights(VideoVAE(config=config).state_dict())
    weights["per_channel_statistics.std-of-means"] = weights["per_channel_statistics.std-of-means"] + 1
    return comfy.sd.VAE(weights, metadata={"config": json.dumps({"vae": config})})


VAES = {
    "sd": _image_vae,
    "flux2": functools.partial(_image_vae, 32, batch_norm_latent=True),
    "wan": lambda: comfy.sd.VAE(seeded.vae_weights("wan", tiny=True)),
    "wan2.2": _wan22,
    "ltxv": _ltxv,
}


@functools.cache
def _vae(name):
    return VAES[name]()


def round_trip(name, frames, height, width):
    vae = _vae(name)
    latent = vae.encode(picture(frames, height, width))
    return [latent, centred(vae.decode(noise(*latent.shape)))]


def tiled(name, *shape):
    vae = _vae(name)
    latent = noise(1, vae.latent_channels, *shape)
    tiles = {"tile_x": shape[-1] * 2 // 3, "tile_y": shape[-2], "overlap": 1}
    return [centred(vae.decode_tiled(latent, **tiles, **({"tile_t": 2, "overlap_t": 1} if len(shape) == 3 else {})))]


def sized(width, height):
    return [centred(_vae("sd").decode(noise(1, 4, height // 8, width // 8)))]


def sdxl_vae_past_fp16():
    """As in the real one, the values between the decoder's blocks outgrow fp16, and each block's norm takes them."""
    vae, peaks = _image_vae(scaled="decoder.up.2.block.0.conv2"), []
    vae.first_stage_model.decoder.norm_out.register_forward_pre_hook(lambda _, x: peaks.append(x[0].abs().max().item()))
    pixels = vae.decode(noise(1, 4, 8, 12))
    assert 65504 < peaks[-1] < float("inf")
    return [centred(pixels)]


def preview(method, form):
    form, device = getattr(comfy.latent_formats, form)(), management.get_torch_device()
    if method == "taesd":
        network = TAESD(latent_channels=form.latent_channels)
        seeded.fill(network.taesd_decoder)
        previewer = latent_preview.TAESDPreviewerImpl(network.to(device))
    else:
        previewer = latent_preview.Latent2RGBPreviewer(form.latent_rgb_factors, form.latent_rgb_factors_bias)
    latent = noise(1, form.latent_channels, *[2] * (form.latent_dimensions == 3), 8, 12)
    return [torch.tensor(numpy.array(previewer.decode_latent_to_preview(latent.to(device))))]


def upscale():
    weights = seeded.weights(ESRGAN(num_filters=32, num_blocks=1, scale=4).state_dict())
    with (
        mock.patch.object(nodes_upscale_model.folder_paths, "get_full_path_or_raise"),
        mock.patch.object(comfy.utils, "load_torch_file", return_value=weights),
    ):
        (model,) = nodes_upscale_model.UpscaleModelLoader.execute("esrgan").args
    return nodes_upscale_model.ImageUpscaleWithModel.execute(model, picture(1, 16, 24)).args
