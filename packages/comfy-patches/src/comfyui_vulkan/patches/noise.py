"""A seed gives the same picture as under --cpu."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from comfyui_vulkan.patching import Editor


def match_the_cpu(sampling: ModuleType, edit: Editor) -> None:
    """Our generator is the CPU's, whose seed ComfyUI shifts so that ancestral noise differs from the initial noise."""

    @edit.wrap(sampling)
    def default_noise_sampler(original: Any, x: torch.Tensor, seed: int | None = None) -> Callable[..., torch.Tensor]:
        draw = original(torch.empty_like(x, device="cpu"), seed)
        return lambda sigma, sigma_next: draw(sigma, sigma_next).to(x.device)
