"""Real architectures, as ComfyUI configures them, at full size and shrunk for tests."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """A diffusion model. `name` is its class in `comfy.supported_models`, and `tiny` overrides `config`."""

    name: str
    config: dict[str, Any]
    tiny: dict[str, Any]
    text_width: int
    pooled_width: int = 768
    tiny_text_width: int | None = None


_UNET = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 320,
    "use_spatial_transformer": True,
    "use_temporal_attention": False,
    "use_temporal_resblock": False,
    "legacy": False,
}

_FLUX = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "vec_in_dim": 768,
    "context_in_dim": 4096,
    "hidden_size": 3072,
    "num_heads": 24,
    "mlp_ratio": 4.0,
    "depth": 19,
    "depth_single_blocks": 38,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "qkv_bias": True,
    "guidance_embed": False,
    "txt_ids_dims": [],
}
_TINY_FLUX = {"hidden_size": 256, "num_heads": 2, "depth": 1, "depth_single_blocks": 1}
_WAN = {"image_model": "wan2.1", "model_type": "t2v", "in_dim": 16, "out_dim": 16}
_WAN_14B = _WAN | {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40}
_TINY_WAN = {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 1}

ARCHITECTURES = {
    "sd15": Architecture(
        "SD15",
        _UNET
        | {
            "context_dim": 768,
            "adm_in_channels": None,
            "use_linear_in_transformer": False,
            "channel_mult": [1, 2, 4, 4],
            "num_res_blocks": [2, 2, 2, 2],
            "transformer_depth": [1] * 6 + [0] * 2,
            "transformer_depth_middle": 1,
            "transformer_depth_output": [1] * 9 + [0] * 3,
        },
        tiny={
            "channel_mult": [1, 1],
            "num_res_blocks": [1, 1],
            "transformer_depth": [1, 0],
            "transformer_depth_output": [0] * 4,
        },
        text_width=768,
    ),
    "sdxl": Architecture(
        "SDXL",
        _UNET
        | {
            "context_dim": 2048,
            "num_classes": "sequential",
            "adm_in_channels": 2816,
            "use_linear_in_transformer": True,
            "channel_mult": [1, 2, 4],
            "num_res_blocks": [2, 2, 2],
            "transformer_depth": [0, 0, 2, 2, 10, 10],
            "transformer_depth_middle": 10,
            "transformer_depth_output": [0] * 3 + [2] * 3 + [10] * 3,
        },
        tiny={
            "channel_mult": [1, 1],
            "num_res_blocks": [1, 1],
            "transformer_depth": [0, 1],
            "transformer_depth_middle": 1,
            "transformer_depth_output": [0] * 4,
        },
        text_width=2048,
        pooled_width=1280,
    ),
    "flux": Architecture(
        "FluxSchnell",
        _FLUX,
        tiny=_TINY_FLUX,
        text_width=4096,
    ),
    "zimage": Architecture(
        "ZImage",
        {
            "image_model": "lumina2",
            "in_channels": 16,
            "patch_size": 2,
            "dim": 3840,
            "cap_feat_dim": 2560,
            "n_layers": 30,
            "n_heads": 30,
            "n_kv_heads": 30,
            "qk_norm": True,
            "axes_dims": [32, 48, 48],
            "axes_lens": [1536, 512, 512],
            "rope_theta": 256.0,
            "ffn_dim_multiplier": 8 / 3,
            "z_image_modulation": True,
            "time_scale": 1000.0,
            "pad_tokens_multiple": 32,
        },
        tiny={"dim": 256, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2},
        text_width=2560,
    ),
    "krea2": Architecture(
        "Krea2",
        {"image_model": "krea2", "features": 6144, "layers": 28, "heads": 48, "kvheads": 12},
        tiny={"features": 256, "layers": 1, "heads": 2, "kvheads": 1, "txtdim": 256, "txtheads": 2, "txtkvheads": 2},
        text_width=12 * 2560,
        tiny_text_width=12 * 256,
    ),
    "wan": Architecture(
        "WAN21_T2V",
        _WAN | {"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30},
        tiny=_TINY_WAN,
        text_width=4096,
    ),
    "wan-14b": Architecture("WAN21_T2V", _WAN_14B, tiny=_TINY_WAN, text_width=4096),
    # One of the two experts of Wan 2.2's 14B image-to-video, which ComfyUI runs as a Wan 2.1 with more inputs.
    "wan22-i2v": Architecture("WAN21_T2V", _WAN_14B | {"in_dim": 36}, tiny=_TINY_WAN, text_width=4096),
    "wan22-5b": Architecture(
        "WAN22_T2V",
        _WAN | {"in_dim": 48, "out_dim": 48, "dim": 3072, "ffn_dim": 14336, "num_heads": 24, "num_layers": 30},
        tiny=_TINY_WAN,
        text_width=4096,
    ),
    "flux2": Architecture(
        "Flux2",
        _FLUX
        | {
            "image_model": "flux2",
            "in_channels": 128,
            "out_channels": 128,
            "patch_size": 1,
            "vec_in_dim": None,
            "context_in_dim": 7680,
            "mlp_ratio": 3.0,
            "depth": 5,
            "depth_single_blocks": 20,
            "axes_dim": [32, 32, 32, 32],
            "theta": 2000,
            "qkv_bias": False,
            "ops_bias": False,
            "global_modulation": True,
            "mlp_silu_act": True,
            "default_ref_method": "index",
            "ref_index_scale": 10.0,
            "txt_ids_dims": [3],
        },
        tiny=_TINY_FLUX,
        text_width=7680,
    ),
    "chroma": Architecture(
        "Chroma",
        {name: value for name, value in _FLUX.items() if name != "guidance_embed"}
        | {
            "image_model": "chroma",
            "in_channels": 64,
            "out_channels": 64,
            "vec_in_dim": None,
            "in_dim": 64,
            "out_dim": 3072,
            "hidden_dim": 5120,
            "n_layers": 5,
        },
        tiny=_TINY_FLUX | {"out_dim": 256, "hidden_dim": 256, "n_layers": 1},
        text_width=4096,
    ),
    "qwen-image": Architecture(
        "QwenImage",
        {"image_model": "qwen_image", "in_channels": 64, "num_layers": 60},
        tiny={"num_layers": 2, "num_attention_heads": 2},
        text_width=3584,
    ),
    "sd3": Architecture(
        "SD3",
        {
            "in_channels": 16,
            "out_channels": 16,
            "patch_size": 2,
            "depth": 24,
            "input_size": None,
            "adm_in_channels": 2048,
            "num_patches": 384**2,
            "pos_embed_max_size": 384,
            "pos_embed_scaling_factor": None,
            "qk_norm": "rms",
            "x_block_self_attn_layers": list(range(13)),
            "context_embedder_config": {
                "target": "torch.nn.Linear",
                "params": {"in_features": 4096, "out_features": 1536},
            },
        },
        tiny={
            "depth": 4,
            "num_blocks": 2,
            "num_patches": 32**2,
            "pos_embed_max_size": 32,
            "x_block_self_attn_layers": [0],
            "context_embedder_config": {
                "target": "torch.nn.Linear",
                "params": {"in_features": 4096, "out_features": 256},
            },
        },
        text_width=4096,
        pooled_width=2048,
    ),
    "ltxv": Architecture(
        "LTXV",
        {"image_model": "ltxv", "num_layers": 28, "attention_head_dim": 64, "cross_attention_dim": 2048},
        tiny={"num_layers": 1, "num_attention_heads": 4, "cross_attention_dim": 256},
        text_width=4096,
    ),
    "ltx2": Architecture(
        "LTXAV",
        {
            "image_model": "ltxav",
            "num_layers": 48,
            "rope_type": "split",
            "frequencies_precision": "float64",
            "use_middle_indices_grid": True,
            "causal_temporal_positioning": True,
        },
        tiny={
            "num_layers": 1,
            "num_attention_heads": 2,
            "cross_attention_dim": 256,
            "audio_num_attention_heads": 2,
            "audio_cross_attention_dim": 128,
            "caption_channels": 256,
            "connector_num_attention_heads": 2,
            "connector_num_layers": 1,
        },
        text_width=2 * 3840,
        tiny_text_width=2 * 256,
    ),
    "h3": Architecture(
        "MiniMaxH3",
        {"image_model": "minimax_h3", "num_layers": 50, "hidden_size": 5376},
        tiny={
            "num_layers": 1,
            "token_refiner_num_layers": 1,
            "hidden_size": 256,
            "num_attention_heads": 2,
            "ffn_hidden_size": 512,
            "time_embed_hidden_size": 128,
            "time_embed_dim": 64,
            "text_dim": 512,
        },
        text_width=5120,
        tiny_text_width=512,
    ),
    "ace15": Architecture(
        "ACEStep15",
        {"audio_model": "ace1.5"},
        tiny={
            **{f"{part}hidden_size": 256 for part in ("", "encoder_")},
            **{f"{part}intermediate_size": 256 for part in ("", "encoder_")},
            **{f"{part}num_heads": 2 for part in ("", "encoder_")},
            **{f"num_{part}_layers": 1 for part in ("lyric", "timbre", "tokenizer")},
            "num_dit_layers": 2,  # one with a sliding window, and one without
            "num_kv_heads": 1,
            "sliding_window": 8,
            "fsq_dim": 256,
        },
        text_width=1024,
    ),
    "hunyuan3d": Architecture(
        "Hunyuan3Dv2_1",
        {"image_model": "hunyuan3d2_1", "hidden_size": 2048, "depth": 21, "guidance_cond_proj_dim": None},
        tiny={"hidden_size": 128, "num_heads": 2, "depth": 3, "num_moe_layers": 1, "num_experts": 4},
        text_width=1024,
    ),
}
