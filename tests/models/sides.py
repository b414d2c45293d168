"""ComfyUI in a process of its own, stock on the CPU or patched on the device, which runs scenes on request.

A scene is a function of `models.scenes`. It builds a seeded model, runs it as a workflow would, and returns tensors.
"""

import multiprocessing
import os
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from comfyui_vulkan.launcher import prepare
from comfyui_vulkan.replay.trust import vouch_for
from comfyui_vulkan.session import Session
from testbed import seeded

_session = Session("force", Path(os.environ["COMFYUI_PATH"]))


class Outcome(NamedTuple):
    arrays: list
    launched: dict
    """By kind of kernel."""
    replayed: int
    not_replayed: dict
    dtypes: set
    """Those of the weights that were on the device at the end."""


def _start(tier, flags):
    if tier is None:
        seeded.import_stock_comfyui("--cpu", *flags)
    else:
        os.environ.update(VKRT_STRICT="1", VKRT_TIER=tier, COMFYUI_VULKAN_REPLAY="always")
        vouch_for(Path(__file__).with_name("scenes"))
        prepare(_session, flags)
    import comfy.model_management  # noqa: F401  (chooses the device)


def _counts():
    runtime = sys.modules.get("vk_runtime")
    return runtime.statistics.take() if runtime else {"gpu": {}, "replayed": 0}


@torch.inference_mode()
def _run(scene, arguments):
    import comfy.model_management as management

    function = pkgutil.resolve_name(f"models.scenes.{scene}")
    management.unload_all_models()
    _counts()
    _session.not_replayed.clear()
    torch.manual_seed(0)
    arrays = [tensor.cpu().double().numpy() for tensor in function(*arguments)]
    dtypes = {weight.dtype for patcher in management.loaded_models() for weight in patcher.model.parameters()}
    counts = _counts()
    return Outcome(arrays, counts["gpu"], counts["replayed"], dict(_session.not_replayed), dtypes)


class Side(ProcessPoolExecutor):
    """Without a tier it is the reference."""

    def __init__(self, tier=None, *flags):
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (tier, flags))

    def begin(self, scene, *arguments):
        return self.submit(_run, scene, arguments)
