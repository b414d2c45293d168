"""A custom node that lets a client read a picture before it is rounded to 8 bits."""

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


NODE_CLASS_MAPPINGS = {"PictureAsLatent": PictureAsLatent}
