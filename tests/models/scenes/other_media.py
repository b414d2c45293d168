"""Music, shapes and segmentation."""

import functools
from unittest import mock

import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import torch
from comfy.ldm.hunyuan3d import vae as shapes
from comfy.ldm.modules.attention import attention_pytorch
from comfy.ldm.sam3 import detector

from models.scenes import noise, picture
from models.scenes.diffusion import _model, _prompts, _sample
from testbed import seeded

# SAM3's masks are boolean. ComfyUI's attention for the CPU adds a mask to the scores, unlike that for any GPU.
detector.optimized_attention = attention_pytorch


def music():
    """ACE-Step 1.5, with lyrics and a recording to take after."""
    extras = {"conditioning_lyrics": noise(1, 12, 1024), "reference_audio_timbre_latents": [noise(1, 64, 30, seed=4)]}
    return _sample(_model("ace15"), noise(1, 64, 30), _prompts("ace15", **extras))


def shape():
    """Hunyuan3D 2.1, whose last layers are a mixture of experts, and its VAE's grid of occupancies."""
    results = _sample(_model("hunyuan3d"), noise(1, 64, 48), _prompts("hunyuan3d"))
    narrow = functools.partial(shapes.ShapeVAE, width=128, heads=2, num_decoder_layers=1, num_encoder_layers=1)
    with mock.patch.object(shapes, "ShapeVAE", narrow):
        network = comfy.sd.VAE(seeded.weights(narrow().state_dict(), torch.float32))
    return [*results, network.decode(noise(1, 64, 48), vae_options={"num_chunks": 200, "octree_resolution": 6})]


def segments():
    """SAM3's detector, prompted by words, a point and a box."""
    device, vision = management.get_torch_device(), {"img_size": 112, "pretrain_img_size": 56, "window_size": 4}
    vision |= {"embed_dim": 128, "mlp_ratio": 1.0, "depth": 2, "global_att_blocks": (1,)}
    with mock.patch.object(
        detector, "Transformer", functools.partial(detector.Transformer, enc_layers=1, dec_layers=2)
    ):
        network = detector.SAM3Detector(num_queries=12, operations=comfy.ops.manual_cast, **vision)
    seeded.fill(network)
    management.load_model_gpu(comfy.model_patcher.ModelPatcher(network, device, management.unet_offload_device()))
    prompts = {
        "text_embeddings": noise(1, 8, 128).to(device),
        "text_mask": (torch.arange(8) < 5)[None].to(device),
        "points": (torch.tensor([[[0.3, 0.6]]]).to(device), torch.ones(1, 1, dtype=torch.long).to(device)),
        "boxes": torch.tensor([[[0.5, 0.4, 0.3, 0.5]]]).to(device),
    }
    found = network(picture(1, 112, 112).movedim(-1, 1).to(device), **prompts, orig_size=(40, 56))
    return [found[part] for part in ("boxes", "scores", "masks")]
