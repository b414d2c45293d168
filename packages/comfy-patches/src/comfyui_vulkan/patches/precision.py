"""Which floating-point types models are loaded in.

A diffusion model that was made for bf16 keeps it: in fp16 many clip their activations, which no guard can see. A VAE
does not, so on a card whose matrix cores take fp16 alone it starts in fp16.
"""

from types import ModuleType
from typing import Any

import torch

from comfyui_vulkan.patching import Editor


def choose_dtypes(management: ModuleType, edit: Editor) -> None:
    adapter = edit.session.selection.gpus[0].adapter
    prefer_fp16 = adapter.tier == "matrix" and not adapter.bf16_matrix
    edit.set_present(management, extended_fp16_support=lambda *_, **__: False)  # it would offer fp16 to Z-Image

    @edit.wrap(management)
    def vae_dtype(original: Any, device: Any, allowed_dtypes: Any) -> torch.dtype:
        if prefer_fp16 and torch.bfloat16 in allowed_dtypes:
            allowed_dtypes = [torch.float16, *allowed_dtypes]
        return original(device, allowed_dtypes)

    @edit.wrap(management)
    def text_encoder_device(original: Any) -> torch.device:
        """ComfyUI would move text encoders to the CPU under --force-fp32."""
        states = management.VRAMState
        roomy = management.vram_state in (states.NORMAL_VRAM, states.HIGH_VRAM)
        return management.get_torch_device() if roomy else original()
