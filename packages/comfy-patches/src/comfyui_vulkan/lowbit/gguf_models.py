"""Loads GGUF files into ComfyUI's models. The functions take the arguments of its own loaders."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import comfy.model_detection
import comfy.sd
import comfy.utils
import torch

from comfyui_vulkan.log import log
from comfyui_vulkan.lowbit import gguf_text
from comfyui_vulkan.lowbit.gguf_diffusers import under_native_names
from comfyui_vulkan.lowbit.gguf_file import GGUFFile
from comfyui_vulkan.lowbit.gguf_layers import loading_gguf
from comfyui_vulkan.lowbit.gguf_shapes import recognisable
from comfyui_vulkan.lowbit.weights import FP8
from qlinear_op.gguf_names import ARCHITECTURES

_VISION_PARTS = ("visual", "vision_model")


def load_diffusion_model(path: str, model_options: dict[str, Any] | None = None, disable_dynamic: bool = False) -> Any:
    file = GGUFFile(path)
    if file.architecture in ARCHITECTURES:
        raise ValueError(f"{file.name} is a text encoder. Load it with the node for GGUF text encoders.")
    options = dict(model_options or {})
    if options.get("dtype") in FP8:  # the file is smaller than that already
        del options["dtype"]
    weights = file.tensors()
    prefix = comfy.model_detection.unet_prefix_from_state_dict(weights)
    weights = recognisable(comfy.utils.state_dict_prefix_replace(weights, {prefix: ""}, filter_keys=True) or weights)
    if comfy.model_detection.model_config_from_unet(weights, "", metadata=file.texts()) is None:
        weights = under_native_names(weights)
    with loading_gguf():
        patcher = comfy.sd.load_diffusion_model_state_dict(weights, options, metadata=file.texts())
    if patcher is None:
        raise ValueError(f"{file.name} holds no diffusion model that this ComfyUI knows.")
    patcher.cached_patcher_init = (load_diffusion_model, (path, options))
    return patcher


class _NoVision(torch.nn.Module):
    """Stands where a vision tower would otherwise run on weights that nothing has set."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "This GGUF text encoder was loaded without its vision part, so it cannot read pictures. "
            "For Qwen-VL, put its mmproj file beside it and name that after it, or choose it in "
            "Load GGUF Text Encoder. For others, use the safetensors file."
        )


def _vision_beside(path: Path) -> Path | None:
    """The mmproj file that is named after a model, whatever either is quantised to."""
    model = re.sub(r"[-_.](ud-)?(i?q\d\w*|b?f16|f32)$", "", path.stem.lower())
    names = {other: other.name.lower() for other in sorted(path.parent.iterdir())}
    found = (other for other, name in names.items() if name.endswith(".gguf") and "mmproj" in name and model in name)
    if vision := next(found, None):
        log.info("%s reads pictures with %s.", path.name, vision.name)
    return vision


def load_text_encoders(
    paths: Sequence[str],
    embedding_directory: Sequence[str] | None = None,
    clip_type: Any = comfy.sd.CLIPType.STABLE_DIFFUSION,
    model_options: dict[str, Any] | None = None,
    disable_dynamic: bool = False,
    vision: str | None = None,
) -> Any:
    """Any of the files may be a safetensors file."""
    parts = []
    for path in paths:
        if path.lower().endswith(".gguf"):
            file = GGUFFile(path)
            tower = (vision or _vision_beside(Path(path))) if file.architecture in gguf_text.TOWERS else None
            parts.append(gguf_text.text_encoder(file, GGUFFile(tower) if tower else None))
        else:
            weights, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
            parts.append(comfy.utils.convert_old_quants(weights, metadata=metadata)[0])
    present = {name for name in _VISION_PARTS for part in parts for key in part if f"{name}." in key}
    with loading_gguf():
        clip = comfy.sd.load_text_encoder_state_dicts(parts, embedding_directory, clip_type, dict(model_options or {}))
    for module in list(clip.cond_stage_model.modules()):
        for name in set(_VISION_PARTS) - present:
            if isinstance(getattr(module, name, None), torch.nn.Module):
                setattr(module, name, _NoVision())
                clip.patcher.size = 0  # measured again when next asked for
    arguments = (paths, embedding_directory, clip_type, model_options, False, vision)
    clip.patcher.cached_patcher_init = (_text_encoder_patcher, arguments)
    return clip


def _text_encoder_patcher(*arguments: Any, disable_dynamic: bool = False) -> Any:
    """ComfyUI calls it for a second GPU."""
    return load_text_encoders(*arguments).patcher
