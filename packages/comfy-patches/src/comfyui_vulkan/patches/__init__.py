"""Every change that we make to ComfyUI. Patches of one module are applied in this order."""

from comfyui_vulkan.patching import Patch

PATCHES = [
    Patch("startup:begin_on_the_cpu", "comfy.cli_args", on_cpu=True),
    Patch("startup:create_model_folders", "folder_paths", on_cpu=True, required=False),
    Patch("startup:add_model_tools", "nodes", on_cpu=True, required=False),
    Patch("cuda:disable_kitchen_backend", "comfy.quant_ops"),
    Patch("kitchen:add_backend", "comfy.quant_ops", required=False),
    Patch("cuda:redirect_calls", "comfy.model_management"),
    Patch("device:use_vulkan", "comfy.model_management"),
    Patch("device:list_all_gpus", "comfy.model_management", required=False),
    Patch("device:report_memory", "comfy.model_management"),
    Patch("device:use_fused_attention", "comfy.model_management"),
    Patch("precision:choose_dtypes", "comfy.model_management"),
    Patch("recovery:keep_worker_alive", "comfy.model_management"),
    Patch("reporting:show_banner", "comfy.model_management", on_cpu=True),
    Patch("shortcuts:decode_in_one_operator", "comfy.text_encoders.llama", required=False),
    Patch("shortcuts:keep_krea_norms_narrow", "comfy.ldm.krea2.model", required=False),
    Patch("noise:match_the_cpu", "comfy.k_diffusion.sampling"),
    Patch("overflow:guard_sampling", "comfy.samplers"),
    Patch("tiling:tile_when_vram_is_full", "comfy.sd", required=False),
    Patch("overflow:guard_vae", "comfy.sd"),
    Patch("recovery:rerun_after_failure", "execution"),
    Patch("reporting:log_each_prompt", "execution"),
    Patch("reporting:time_nodes", "execution", required=False),
    Patch("panel:serve", "server", on_cpu=True, required=False),
]
