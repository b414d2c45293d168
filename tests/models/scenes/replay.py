"""Five steps beside ControlNets, ComfyUI's own patches and a node pack, for comparing replay with stock ComfyUI."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import comfy.cldm.dit_embedder
import comfy.controlnet as controlnet
import comfy.model_management
import comfy.ops
import comfy.sample
import comfy.samplers
import comfy.supported_models
import torch
from comfy.ldm.flux.controlnet import ControlNetFlux
from comfy.ldm.hydit.controlnet import HunYuanControlNet
from comfy.ldm.qwen_image.controlnet import QwenImageControlNetModel, QwenImageFunControlNetModel
from comfy.model_patcher import ModelPatcher
from comfy.t2i_adapter.adapter import Adapter
from comfy_extras import nodes_easycache, nodes_freelunch, nodes_hypertile, nodes_model_downscale, nodes_pag, nodes_sag

from models import meddling
from models.scenes import noise, picture
from models.scenes.diffusion import _latent, _model, _prompts, _sample
from testbed import seeded

STEPS = 5
PATCHES = {
    "FreeU_V2": lambda model: nodes_freelunch.FreeU_V2.execute(model, 1.3, 1.4, 0.9, 0.2)[0],
    "PerturbedAttentionGuidance": lambda model: nodes_pag.PerturbedAttentionGuidance.execute(model, 1.0)[0],
    "SelfAttentionGuidance": lambda model: nodes_sag.SelfAttentionGuidance.execute(model, 0.5, 2.0)[0],
    "HyperTile": lambda model: nodes_hypertile.HyperTile.execute(model, 8, 3, 2, False)[0],
    "PatchModelAddDownscale": lambda model: nodes_model_downscale.PatchModelAddDownscale.execute(
        model, 3, 2.0, 0.0, 0.5, True, "bilinear", "bilinear"
    )[0],
}


def patched(patch):
    """`patch` may also be "uni_pc", for that sampler, or "log", for Flux under --verbose."""
    architecture, root = "flux" if patch == "log" else "sdxl", logging.getLogger()
    model = PATCHES.get(patch, lambda model: model)(_model(architecture))
    level = root.level
    try:
        root.setLevel(logging.DEBUG if patch == "log" else level)
        latent = _latent(model, (16, 24) if patch == "HyperTile" else (8, 12))  # large enough for a choice of tiles
        return _sample(model, latent, _prompts(architecture), "uni_pc" if patch == "uni_pc" else "euler", STEPS)
    finally:
        root.setLevel(level)


def step_cache(architecture, kind, threshold, control=None):
    """Of ten steps, it may skip those in the middle."""
    model = getattr(nodes_easycache, f"{kind}Node").execute(_model(architecture), threshold, 0.2, 0.7, False)[0]
    extras = {}
    if control:
        extras["control"], hint = _control(control, model)
        extras["control"].set_cond_hint(hint, strength=0.8)
    return _sample(model, _latent(model), _prompts(architecture, **extras), steps=2 * STEPS)


def in_a_worker_thread():
    """As ComfyUI calls a model on each of several GPUs."""
    model = _model("sdxl").clone()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        apply = torch.no_grad()(model.model.apply_model)
        with mock.patch.object(model.model, "apply_model", lambda *a, **k: pool.submit(apply, *a, **k).result()):
            return _sample(model, _latent(model), _prompts("sdxl"), steps=STEPS)


def _seeded(network):
    seeded.fill(network, seed=1)
    for buffer in network.buffers():
        buffer.copy_(noise(*buffer.shape))
    return network


def _control(kind, model):
    """Returns it with its hint. The classes and options are those that ComfyUI's loader gives each kind of file."""
    options = {"operations": comfy.ops.disable_weight_init}
    config, network = model.model.model_config.unet_config | options, model.model.diffusion_model
    image, latent = picture(1, 64, 96).movedim(-1, 1), noise(1, 16, 8, 12, seed=5)
    wrap = functools.partial(controlnet.ControlNet, load_device=model.load_device)
    if kind == "sd15":
        return wrap(_seeded(comfy.cldm.cldm.ControlNet(**config, hint_channels=3))), image
    if kind == "union":
        union = comfy.cldm.cldm.ControlNet(**config, hint_channels=3, union_controlnet_num_control_type=8)
        union.transformer_layes = torch.nn.Identity()  # its width is fixed to that of a whole SDXL
        union.task_embedding = torch.nn.Parameter(torch.empty(8, 64))
        union.spatial_ch_projs = comfy.ops.disable_weight_init.Linear(64, 64)
        control = wrap(_seeded(union))
        control.set_extra_arg("control_type", [2])
        return control, image
    if kind == "control-lora":
        own = _seeded(comfy.cldm.cldm.ControlNet(**config, hint_channels=3)).state_dict()
        weights = {name: weight for name, weight in own.items() if name not in network.state_dict()}
        factors = {"time_embed.2.up": noise(256, 4) / 2, "time_embed.2.down": noise(4, 256) / 16}
        return controlnet.ControlLora(weights | factors), image
    if kind == "t2i-adapter":
        adapter = Adapter([64], nums_rb=1, cin=3 * 64, ksize=1, sk=True, use_conv=False, xl=False)
        return controlnet.T2IAdapter(_seeded(adapter), 3, 4, "nearest-exact"), image
    if kind == "sd3":
        return wrap(_seeded(comfy.cldm.mmdit.ControlNet(**config)), compression_ratio=1), latent
    if kind == "sd3.5":
        depth, pooled = config["depth"], config["adm_in_channels"]
        embedder = comfy.cldm.dit_embedder.ControlNetEmbedder(
            None, 2, 16, 64, depth, pooled, 1, depth, False, "cpu", torch.float32, **options
        )
        return controlnet.ControlNetSD35(_seeded(embedder), compression_ratio=1, load_device=model.load_device), latent
    if kind in ("flux", "flux-mistoline"):
        return wrap(_seeded(ControlNetFlux(mistoline=kind != "flux", **config)), extra_conds=["y", "guidance"]), image
    if kind == "flux-union":
        union = ControlNetFlux(latent_input=True, num_union_modes=4, control_latent_channels=16, **config)
        control = wrap(_seeded(union), compression_ratio=1, extra_conds=["y", "guidance"])
        control.set_extra_arg("control_type", [2])
        return control, latent
    if kind == "qwen-image":
        return wrap(_seeded(QwenImageControlNetModel(**config)), compression_ratio=1), latent.unsqueeze(2)
    heads, blocks = config["num_attention_heads"], config["num_layers"]
    fun = QwenImageFunControlNetModel(
        132, network.inner_dim, heads, network.inner_dim // heads, 1, blocks, (0,), **options
    )
    fun = controlnet.QwenFunControlNet(_seeded(fun), compression_ratio=1, load_device=model.load_device)
    return fun, latent.unsqueeze(2)


def controlled(kind):
    families = {"sd15": "sd15", "sd3": "sd3", "flux": "flux", "qwen": "qwen-image"}
    architecture = next((name for prefix, name in families.items() if kind.startswith(prefix)), "sdxl")
    model = _model(architecture)
    control, hint = _control(kind, model)
    control.set_cond_hint(hint, strength=0.8)
    return _sample(model, _latent(model), _prompts(architecture, control=control), steps=STEPS, cfg=1.0)


def controlled_hunyuan_dit():
    """Both networks write into the prompt's tensor that they are given."""
    sizes = {"hidden_size": 32, "num_heads": 2, "text_states_dim": 32, "text_states_dim_t5": 32}
    sizes |= {"text_len": 8, "text_len_t5": 8}
    config = comfy.supported_models.HunyuanDiT({"image_model": "hydit", "depth": 6} | sizes)
    config.set_inference_dtype(torch.float32, None)
    model = ModelPatcher(config.get_model({}), comfy.model_management.get_torch_device(), torch.device("cpu"))
    _seeded(model.model.diffusion_model)
    network = HunYuanControlNet(**sizes, dtype=torch.float32, operations=comfy.ops.disable_weight_init)
    del network.blocks[2:], network.after_proj_list[2:]  # one for each skip connection
    control = controlnet.ControlNet(
        _seeded(network),
        compression_ratio=1,
        load_device=model.load_device,
        extra_conds=["text_embedding_mask", "encoder_hidden_states_t5", "text_embedding_mask_t5"],
        strength_type=controlnet.StrengthType.CONSTANT,
    )
    control.set_cond_hint(noise(1, 4, 8, 12, seed=5), strength=0.8)
    mask = (torch.arange(8) < 5).long()[None]
    extras = {"attention_mask": mask, "attention_mask_mt5xl": mask, "conditioning_mt5xl": noise(1, 8, 32, seed=6)}
    prompts = [[[noise(1, 8, 32, seed=seed), extras | {"control": control}]] for seed in (1, 2)]
    return _sample(model, _latent(model), prompts, steps=STEPS, cfg=1.0)


def meddled(how):
    """The pack acts once, when a step has been replayed."""
    stages = getattr(meddling, how)(_model("sdxl"))
    model = next(stages)

    def after_step(step, *_):
        if step == 2:
            next(stages)
        elif step == STEPS:
            next(stages, None)

    return _sample(model, _latent(model), _prompts("sdxl"), steps=STEPS + 1, cfg=1.0, callback=after_step)


def custom_sampler():
    model = _model("sdxl")
    with mock.patch.object(comfy.samplers, "sampler_object", lambda _: comfy.samplers.KSAMPLER(meddling.sampler)):
        return _sample(model, _latent(model), _prompts("sdxl"), steps=STEPS, cfg=1.0)
