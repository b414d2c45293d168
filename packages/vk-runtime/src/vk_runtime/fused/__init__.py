"""Operators that models spell out in several, each as one call.

They go past PyTorch's dispatcher, so ask `can_fuse` first. Each raises `Unsupported` for arguments that it leaves to
the plain operators.
"""

import torch

from ..backend import private
from ..backend.devices import NAME
from ..kernels.core.view import Unsupported
from .decoder import Decoder, DecoderWeights
from .encoder import Encoder, EncoderWeights
from .norm import adaptive_layer_norm, adaptive_rms_norm, channel_norm
from .rope import Rope
from .transformer import geglu, joined_attention

__all__ = [
    "Decoder",
    "DecoderWeights",
    "Encoder",
    "EncoderWeights",
    "Rope",
    "Unsupported",
    "adaptive_layer_norm",
    "adaptive_rms_norm",
    "can_fuse",
    "channel_norm",
    "geglu",
    "joined_attention",
]


def can_fuse(x: torch.Tensor) -> bool:
    """Whether it is on the GPU, and no gradient, autocast, subclass or mode would miss the operators."""
    if type(x) is not torch.Tensor or torch.is_grad_enabled() or torch.is_autocast_enabled(NAME):
        return False
    return x.device.type == NAME and not private.modes_are_active()
