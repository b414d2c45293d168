"""What each side runs. These modules import ComfyUI, so only a side's process may import them."""

import torch


def noise(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def picture(*shape):
    """[..., height, width, 3] between 0 and 1."""
    return noise(*shape, 3).sigmoid()


def centred(pixels):
    """Without the grey that all pictures share, which would flatter a relative error."""
    return pixels - 0.5
