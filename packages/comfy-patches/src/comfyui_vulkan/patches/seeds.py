"""A seed gives the same picture as under --cpu."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from comfyui_vulkan.patching import Editor


def match_noise(sampling: ModuleType, edit: Editor) -> None:
    """Our generator is the CPU's, whose seed ComfyUI shifts so that ancestral noise differs from the initial noise."""

    @edit.wrap(sampling)
    def default_noise_sampler(original: Any, x: torch.Tensor) -> Callable[..., torch.Tensor]:
        draw = original(x.cpu())
        return lambda *args, **kwargs: draw(*args, **kwargs).to(x.device)


def match_timesteps(model_sampling: ModuleType, edit: Editor) -> None:
    """Common schedules put a step halfway between two timesteps, where the last bit of a logarithm decides."""
    discrete = model_sampling.ModelSamplingDiscrete
    edit.set(discrete, _apply=lambda self, *_, **__: self)  # its tables stay on the CPU, and so does the scheduler
    known = edit.guard(discrete.timestep)

    @edit.wrap(discrete)
    def timestep(original: Any, self: Any, sigma: torch.Tensor) -> torch.Tensor:
        if sigma.is_cpu or not known.holds():
            return original(self, sigma.cpu()).to(sigma.device)
        # Asking the CPU would drain the GPU's queue at every step.
        return (sigma[..., None] >= _boundaries(self.log_sigmas).to(sigma.device)).sum(-1)


@functools.lru_cache(maxsize=4)
def _boundaries(log_sigmas: torch.Tensor) -> torch.Tensor:
    """For each timestep after the first, the least sigma that the CPU finds nearer to it than to the one before."""
    below, above = log_sigmas[:-1, None], log_sigmas[1:, None]
    halfway = ((below + above) / 2).exp()
    nearby = (halfway.view(torch.int32) + torch.arange(-64, 65, dtype=torch.int32)).view(torch.float32)
    nearer = (nearby.log() - above).abs() < (nearby.log() - below).abs()
    return nearby.where(nearer, torch.inf).amin(1)
