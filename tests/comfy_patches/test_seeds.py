"""A sigma belongs to the same timestep on the GPU as on the CPU."""

from pathlib import Path
from types import SimpleNamespace

import torch

import vk_runtime
from comfyui_vulkan.patches import seeds
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.session import Session


class Schedule(torch.nn.Module):
    """Stable Diffusion's, in which a sigma takes the timestep whose logarithm is nearest."""

    def __init__(self):
        super().__init__()
        kept = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000, dtype=torch.float64) ** 2).cumprod(0)
        self.register_buffer("log_sigmas", ((1 - kept) / kept).sqrt().log().float())

    def timestep(self, sigma):
        return (sigma.log() - self.log_sigmas[:, None]).abs().argmin(0)


def test_ties_and_their_neighbours(device):
    edit = Editor(Session("force", Path()), "seeds:match_timesteps")
    edit.guard = lambda _: SimpleNamespace(holds=lambda: True)  # for the stand-in above
    seeds.match_timesteps(SimpleNamespace(ModelSamplingDiscrete=Schedule), edit)
    edit.commit()
    schedule = Schedule().to("vk")
    logs = schedule.log_sigmas
    ties = (0.5 * logs[:-1] + 0.5 * logs[1:]).exp()
    sigmas = torch.cat([ties, ties * (1 + 2e-7), ties * (1 - 2e-7), logs.exp(), torch.tensor([1e-4, 1e4])])
    vk_runtime.statistics.take()
    found = schedule.timestep(sigmas.to("vk"))
    assert vk_runtime.statistics.take()["downloaded_bytes"] == 0
    assert found.device.type == "vk"
    assert found.cpu().equal(schedule.timestep(sigmas))
