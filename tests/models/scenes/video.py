"""Video from a picture, with sound where the model makes it, and those models' VAEs."""

import dataclasses
import functools
import json
import re
from unittest import mock

import comfy.sd
import torch
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.lightricks.vae.causal_audio_autoencoder import CausalAudioAutoencoder
from comfy.ldm.minimax import audio_vae, vae
from comfy.nested_tensor import NestedTensor

from models.scenes import centred, noise, picture
from models.scenes.diffusion import _model, _prompts, _sample
from testbed import seeded


def _noisy(latent):
    return NestedTensor([noise(*part.shape) for part in latent.unbind()]) if latent.is_nested else noise(*latent.shape)


def _after_the_first_frame(latent):
    mask = torch.ones_like(latent[:, :1])
    mask[:, :, 0] = 0
    return mask


def wan22(architecture):
    """The 14B takes the picture as more channels. The 5B keeps it as a frame, which has a timestep of its own."""
    latent = _noisy(seeded.empty_latent(architecture, 96, 64, 5))
    mask = _after_the_first_frame(latent)
    if architecture == "wan22-5b":
        return _sample(_model(architecture), latent, _prompts(architecture), noise_mask=mask)
    prompts = _prompts(architecture, concat_latent_image=latent.flip(1), concat_mask=mask.repeat(1, 4, 1, 1, 1))
    return _sample(_model(architecture), latent, prompts)


def ltx2(version):
    """Its first frame is given. The prompt still has to pass the model's own connectors."""
    later = {"apply_gated_attention": True, "cross_attention_adaln": True} if version == "2.3" else {}
    latent = _noisy(seeded.empty_latent("ltx2", 96, 64, 9))
    video, sound = latent.unbind()
    prompts = _prompts("ltx2", frame_rate=24.0, unprocessed_ltxav_embeds=True)
    prompts = [[[text[..., :256], extras]] for ((text, extras),) in prompts]
    mask = NestedTensor((_after_the_first_frame(video), torch.ones_like(sound)))
    return _sample(_model("ltx2", **later), latent, prompts, noise_mask=mask)


def h3(modulation):
    """With a first frame. Smaller files have a table in the place of the network that embeds the timestep."""
    model = _model("h3", adaln_curve_grid=16) if modulation == "table" else _model("h3")
    if modulation == "table":
        table = model.model.diffusion_model.adaln_t_table
        table.copy_(noise(*table.shape))
    keyframes = [{"resolved_frame_index": 0, "latent": noise(1, 24, 1, 4, 6)}]
    prompts = _prompts("h3", minimax_keyframes=keyframes, minimax_frame_count=5)
    return _sample(model, seeded.empty_latent("h3", 96, 64, 5), prompts)


def h3_past_the_largest_allocation():
    """As on a real card from 260 frames, and later for q, k and v too. Each half or third of those results fits."""
    model, latent = _model("h3"), seeded.empty_latent("h3", 384, 224, 22)
    if model.load_device.type != "vk":
        return _sample(model, latent, _prompts("h3"), steps=1, cfg=1.0)
    from vk_runtime.backend import devices, slabs

    device = devices.gpu().device
    model.partially_load(model.load_device, 1e12)
    with (
        mock.patch.object(device, "adapter", dataclasses.replace(device.adapter, max_allocation=3 << 19)),
        mock.patch.object(slabs, "on_gpu", wraps=slabs.on_gpu) as in_slabs,
    ):
        results = _sample(model, latent, _prompts("h3"), steps=1, cfg=1.0)
    names = [call.args[0].name() for call in in_slabs.call_args_list]
    assert sum(name.endswith("::linear") for name in names) == 2 and any("attention" in name for name in names)
    return results


def _trained_like(network):
    """Seeded parameters. Of the buffers, filters stay as they are, and statistics are near those of unit noise."""
    buffers = dict(network.named_buffers())
    kept = {name: tensor for name, tensor in buffers.items() if name.endswith("filter")}
    weights = seeded.weights(network.state_dict(), torch.float32) | kept
    return weights | {name: weights[name] + 1 for name in weights if re.search(r"std|^encoder\..*alpha$", name)}


@functools.cache
def _h3_video_vae():
    narrow = functools.partial(vae.MiniMaxH3VideoVAE, ch=32, ch_mult=(1, 1, 1, 1, 1, 1), num_res_blocks=1)
    decoder = functools.partial(vae.ViT3DDecoder, num_layers=1, heads=2)
    with mock.patch.multiple(vae, MiniMaxH3VideoVAE=narrow, ViT3DDecoder=decoder):
        return comfy.sd.VAE(_trained_like(narrow()))


def h3_vae():
    network = _h3_video_vae()
    return [network.encode(picture(1, 32, 48)), centred(network.decode(noise(1, 24, 7, 2, 3)))]


def h3_sound_vae():
    narrow = functools.partial(audio_vae.MiniMaxH3AudioVAE, encoder_dim=8, latent_dim=256, decoder_dim=128)
    vocoder = functools.partial(audio_vae.BigVGAN, resblock_kernel_sizes=(3,), resblock_dilation_sizes=((1, 3),))
    with mock.patch.multiple(audio_vae, MiniMaxH3AudioVAE=narrow, BigVGAN=vocoder):
        weights = _trained_like(narrow())
        # At full gain the residuals add up until nearly every sample is clipped.
        weights |= {name: tensor / 2 for name, tensor in weights.items() if re.fullmatch(r"decoder\..*weight", name)}
        network = comfy.sd.VAE(weights)
    sound = network.decode(noise(1, 32, 2, 2))
    assert sound.abs().max() < 1
    return [network.encode(noise(1, 1600, 2) / 4), sound - sound.mean()]


def ltx2_sound_vae():
    """Encoding takes a mel spectrogram, and so an FFT."""
    config = CausalAudioAutoencoder.get_default_config(None)
    config["model"]["params"]["ddconfig"] |= {"ch": 16, "num_res_blocks": 1}
    vocoder = {"upsample_initial_channel": 64, "resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3, 5]]}
    metadata = {"config": json.dumps({"audio_vae": config, "vocoder": vocoder})}
    network = comfy.sd.VAE(_trained_like(AudioVAE(metadata)), metadata=metadata)
    return [network.encode(noise(1, 8192, 2) / 4), network.decode(noise(1, 8, 3, 16))]
