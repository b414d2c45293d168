"""Custom nodes for a client: to skip the text encoder, to read a picture unrounded, and to patch as a pack does."""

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


class PackPatch:
    """Runs in every cross-attention and changes nothing, so all that it costs is that no step is replayed."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model: Any) -> tuple[Any]:
        patched = model.clone()
        patched.set_model_attn2_output_patch(lambda hidden, options: hidden)
        return (patched,)


NODE_CLASS_MAPPINGS = {kind.__name__: kind for kind in (PictureAsLatent, SeededText, PackPatch)}
