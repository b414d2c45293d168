"""Loads GGUF files into ComfyUI's models. ComfyUI calls a loader again, with `disable_dynamic`, for a second GPU."""

from collections.abc import Sequence
from typing import Any, NoReturn

import comfy.sd
import comfy.utils
import torch

from comfyui_vulkan.lowbit import gguf_text
from comfyui_vulkan.lowbit.gguf_file import GGUFFile

_VISION_PARTS = ("visual", "vision_model")


def load_diffusion_model(path: str, disable_dynamic: bool = False) -> Any:
    file = GGUFFile(path)
    if file.architecture in gguf_text.ARCHITECTURES:
        raise ValueError(f"{file.name} is a text encoder. Load it with the node for GGUF text encoders.")
    patcher = comfy.sd.load_diffusion_model_state_dict(file.tensors(), metadata=file.texts())
    if patcher is None:
        raise ValueError(f"{file.name} holds no diffusion model that this ComfyUI knows.")
    patcher.cached_patcher_init = (load_diffusion_model, (path,))
    return patcher


class _NoVision(torch.nn.Module):
    """Stands where a vision tower would otherwise run on weights that nothing has set."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "This GGUF text encoder was loaded without its vision part, so it cannot read pictures. "
            "For Qwen-VL, choose its mmproj file in the loader; for others, use the safetensors file."
        )


def load_text_encoders(paths: Sequence[str], vision: str | None, clip_type: Any, embeddings: Sequence[str]) -> Any:
    """Any of the files may be a safetensors file."""
    tower, parts = GGUFFile(vision) if vision else None, []
    for path in paths:
        if path.lower().endswith(".gguf"):
            parts.append(gguf_text.text_encoder(GGUFFile(path), tower))
        else:
            weights, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
            parts.append(comfy.utils.convert_old_quants(weights, metadata=metadata)[0])
    present = {name for name in _VISION_PARTS for part in parts for key in part if f"{name}." in key}
    clip = comfy.sd.load_text_encoder_state_dicts(parts, embeddings, clip_type)
    for module in list(clip.cond_stage_model.modules()):
        for name in set(_VISION_PARTS) - present:
            if isinstance(getattr(module, name, None), torch.nn.Module):
                setattr(module, name, _NoVision())
                clip.patcher.size = 0  # measured again when next asked for
    clip.patcher.cached_patcher_init = (_text_encoder_patcher, (paths, vision, clip_type, embeddings))
    return clip


def _text_encoder_patcher(*arguments: Any, disable_dynamic: bool = False) -> Any:
    return load_text_encoders(*arguments).patcher
