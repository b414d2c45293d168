"""A step is thousands of operators, for whose Python a quick GPU waits. Later steps replay an earlier one."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from comfyui_vulkan.patching import Editor
from comfyui_vulkan.replay.replayer import Replayer

FEWEST_STEPS = 4  # the first plans, and capturing the second costs the host up to what two replays save
_replayers: ContextVar[Callable[[torch.nn.Module], Replayer] | None] = ContextVar("replayers", default=None)


def replay_while_sampling(samplers: ModuleType, edit: Editor) -> None:
    """Graphs end with the sampler's run, as they refer to the weights."""
    edit.expect(samplers, "KSAMPLER")
    poll = samplers.comfy.model_management.throw_exception_if_processing_interrupted

    @edit.wrap(samplers.KSAMPLER)
    def sample(original: Any, self: Any, model_wrap: Any, sigmas: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        pays = len(sigmas) > FEWEST_STEPS and sigmas.device.type == "vk"
        token = _replayers.set(functools.cache(lambda network: Replayer(network, poll)) if pays else None)
        try:
            return original(self, model_wrap, sigmas, *args, **kwargs)
        finally:
            _replayers.reset(token)


def _make_replayable(kind: type[torch.nn.Module]) -> None:
    """ComfyUI has no list of its networks' classes, so each is patched when it is first used."""
    original = kind.__call__
    if hasattr(original, "is_replayable") or not kind.__module__.startswith("comfy."):
        return

    @functools.wraps(original)
    def call(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (replayer_of := _replayers.get()) is None:
            return original(self, *args, **kwargs)
        return replayer_of(self).call(original, args, kwargs)

    call.is_replayable = True  # type: ignore[attr-defined]
    kind.__call__ = call  # type: ignore[method-assign]


def replay_diffusion_models(model_base: ModuleType, edit: Editor) -> None:
    edit.expect(model_base, "BaseModel")

    @edit.wrap(model_base.BaseModel)
    def __init__(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if hasattr(self, "diffusion_model"):
            _make_replayable(type(self.diffusion_model))


def replay_control_nets(controlnet: ModuleType, edit: Editor) -> None:
    edit.expect(controlnet, "ControlNet")

    @edit.wrap(controlnet.ControlNet)
    def pre_run(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _make_replayable(type(self.control_model))
