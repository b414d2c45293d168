"""Custom nodes that let a client skip the text encoder, and read a picture before it is rounded to 8 bits."""

from typing import Any

import torch


class PictureAsLatent:
    """Passes a picture on to Save Latent, which keeps every bit."""

    RETURN_TYPES = ("LATENT",)
    FUNCTION = "wrap"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"images": ("IMAGE",)}}

    def wrap(self, images: torch.Tensor) -> tuple[dict[str, torch.Tensor]]:
        return ({"samples": images},)


class SeededText:
    """What a text encoder would return. A new `serial` changes nothing, but defeats ComfyUI's cache."""

    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "make"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": dict.fromkeys(("tokens", "width", "serial"), ("INT", {}))}

    def make(self, tokens: int, width: int, serial: int) -> tuple[list[Any]]:
        text = torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(0))
        return ([[text, {"pooled_output": text[:, 0, :768]}]],)


NODE_CLASS_MAPPINGS = {"PictureAsLatent": PictureAsLatent, "SeededText": SeededText}
