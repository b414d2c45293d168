"""Tiny seeded instances of ComfyUI's own models, and its own LoRA loader, to compare with."""

# ruff: noqa: C408 (these are keyword arguments of the models)

import functools
import logging
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch

sys.path.append(os.environ["COMFYUI_PATH"])

import comfy.cli_args

with mock.patch.object(comfy.cli_args.args, "cpu", True):
    import comfy.diffusers_convert
    import comfy.lora
    import comfy.sd
    from comfy import model_patcher, sd1_clip, sdxl_clip, supported_models

CPU = torch.device("cpu")
_UNET = dict(
    image_size=32, in_channels=4, out_channels=4, model_channels=32, channel_mult=[1, 1, 2], num_res_blocks=[2, 2, 2],
    transformer_depth_middle=1, context_dim=32, use_spatial_transformer=True, legacy=False,
)  # fmt: skip
_FLUX = dict(
    in_channels=16, out_channels=16, hidden_size=128, num_heads=1, depth=1, depth_single_blocks=1, mlp_ratio=4.0,
    context_in_dim=32, vec_in_dim=16, axes_dim=[16, 56, 56], theta=10000, qkv_bias=True, guidance_embed=True,
)  # fmt: skip
CONFIGS = {
    "SD15": _UNET | dict(transformer_depth=[1, 1, 1, 1, 0, 0], transformer_depth_output=[1] * 6 + [0] * 3),
    "SDXL": _UNET | dict(
        transformer_depth=[0, 0, 0, 0, 2, 1], transformer_depth_output=[0] * 6 + [1] * 3, num_classes="sequential",
        adm_in_channels=16, use_linear_in_transformer=True,
    ),
    "Flux": _FLUX | dict(image_model="flux", patch_size=2, txt_ids_dims=[]),
    "HunyuanVideo": _FLUX | dict(
        image_model="hunyuan_video", patch_size=[1, 2, 2], byt5=False, meanflow=False, use_cond_type_embedding=False,
        vision_in_dim=None, meanflow_sum=False,
    ),
    "SD3": dict(
        in_channels=16, depth=2, input_size=None, adm_in_channels=16, num_patches=4, pos_embed_max_size=2,
        qk_norm="rms", x_block_self_attn_layers=[0],
        context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": 16, "out_features": 128}},
    ),
    "PixArtAlpha": dict(image_model="pixart_alpha", hidden_size=48, depth=1, num_heads=2, caption_channels=16),
    "AuraFlow": dict(dim=32, n_layers=2, n_double_layers=1, n_heads=2, global_conddim=32, cond_seq_dim=16, max_seq=4),
    "ZImage": dict(
        dim=32, n_layers=1, n_refiner_layers=1, n_heads=1, qk_norm=True, cap_feat_dim=16, axes_dims=[8, 12, 12],
        multiple_of=16, z_image_modulation=True,
    ),
    "Krea2": dict(features=64, tdim=16, txtdim=32, heads=1, kvheads=1, layers=1, txtheads=1, txtkvheads=1),
    "QwenImage": dict(num_layers=1, num_attention_heads=1, joint_attention_dim=16),
    "WAN21_I2V": dict(
        image_model="wan2.1", model_type="i2v", dim=32, ffn_dim=256, num_heads=1, num_layers=1, text_dim=16, in_dim=36,
    ),
}  # fmt: skip
_CLIP = dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, num_hidden_layers=3, projection_dim=32)


def _seeded(module):
    generator = torch.Generator().manual_seed(1)
    for tensor in (*module.parameters(), *filter(torch.is_floating_point, module.buffers())):  # both start unset
        tensor.data = torch.randn(tensor.shape, generator=generator) / 8
    return module


class Model:
    """A model with its text encoders, and the tensors of the checkpoint that ComfyUI would save of it."""

    def __init__(self, family):
        config = getattr(supported_models, family)(CONFIGS[family])
        config.set_inference_dtype(torch.float32, None)
        self.config = config
        self.unet = model_patcher.ModelPatcher(_seeded(config.get_model({}, device=CPU)), CPU, CPU)
        self.clip = None
        if encoder := {"SD15": sd1_clip.SD1ClipModel, "SDXL": sdxl_clip.SDXLClipModel}.get(family):
            options = {"clip_l_model_config": _CLIP, "clip_g_model_config": _CLIP}
            self.clip = model_patcher.ModelPatcher(
                _seeded(encoder(dtype=torch.float32, model_options=options)), CPU, CPU
            )
        self.key_map = comfy.lora.model_lora_keys_unet(self.unet.model, {})
        if self.clip:
            comfy.lora.model_lora_keys_clip(self.clip.model, self.key_map)
        self.weights = {
            key: value
            for part in filter(None, (self.unet, self.clip))
            for key, value in part.model.state_dict().items()
        }
        self.checkpoint = self._saved(self.weights)

    def _saved(self, weights):
        saved = {f"model.{key}": value for key, value in weights.items() if key.startswith("diffusion_model.")}
        if self.clip:
            text = {key: value for key, value in weights.items() if key.startswith("clip_")}
            saved |= self.config.process_clip_state_dict_for_saving(text)
        return saved

    def shape(self, root):
        """Of the weight, or the part of one, that a root addresses; None if the checkpoint lacks it."""
        target = self.key_map[root]
        key, part = (target, None) if isinstance(target, str) else target[:2]
        if key not in self.weights or key.startswith("clip_l.transformer.text_projection"):
            return None
        shape = tuple(self.weights[key].shape)
        return (part[2], *shape[1:]) if part else shape

    def patched(self, *loras):
        """The checkpoint after ComfyUI has loaded each (LoRA, strength, text strength). It must use every key."""
        clip = self.clip and SimpleNamespace(cond_stage_model=self.clip.model, patcher=self.clip.clone())
        unet = self.unet
        complaints = logging.Handler(logging.WARNING)
        complaints.emit = mock.Mock()
        logging.getLogger().addHandler(complaints)
        try:
            if clip:
                clip.clone, clip.add_patches = lambda: clip, clip.patcher.add_patches
            for lora, *strengths in loras:
                unet, _ = comfy.sd.load_lora_for_models(unet, clip, dict(lora), strengths[0], strengths[-1])
            patches = unet.patches | (clip.patcher.patches if clip else {})
            weights = {
                key: comfy.lora.calculate_weight(patches[key], value.float().clone(), key) if key in patches else value
                for key, value in self.weights.items()
            }
        finally:
            logging.getLogger().removeHandler(complaints)
        assert [call.args[0].getMessage() for call in complaints.emit.call_args_list] == []
        return self._saved(weights)


model = functools.cache(Model)
