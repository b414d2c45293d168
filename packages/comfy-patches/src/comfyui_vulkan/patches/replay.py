"""A step is thousands of operators, for whose Python a quick GPU waits. Later steps replay an earlier one."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module

from comfyui_vulkan.patching import Editor
from comfyui_vulkan.replay.replayer import Replayer
from comfyui_vulkan.replay.run import mode, replaying

_AROUND_THE_NETWORK = "diffusion_model"  # ComfyUI's WrappersMP.DIFFUSION_MODEL
_replayers: list[Replayer] = []
"""That of the sampler which is running. ComfyUI's threads for several GPUs use it too."""


def replay_while_sampling(samplers: ModuleType, edit: Editor) -> None:
    mode()
    reasons = edit.session.not_replayed

    @edit.wrap(samplers.KSAMPLER)
    def sample(original: Any, self: Any, model_wrap: Any, sigmas: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, self, model_wrap, sigmas, *args, **kwargs)
        if sigmas.device.type != "vk":
            return run()
        networks = list(_networks(model_wrap))
        with replaying(networks, len(sigmas) - 1, sys._getframe(), reasons) as replayer:
            if not replayer:
                return run()
            for network in networks:
                if not _make_replayable(type(network)):
                    reasons.setdefault(type(network).__name__, "it is a custom node's model")
            _replayers.append(replayer)
            try:
                return run()
            finally:
                _replayers.remove(replayer)


def _networks(guider: Any) -> Iterator[Module]:
    """The diffusion model, and the ControlNets that are run at each step."""
    found = [getattr(getattr(guider, "inner_model", None), "diffusion_model", None)]
    for conditioning in getattr(guider, "conds", {}).values():
        for entry in conditioning or ():
            control = entry.get("control")
            while control is not None:
                found.append(getattr(control, "control_model", None))
                control = getattr(control, "previous_controlnet", None)
    return (network for network in found if isinstance(network, Module))


def _make_replayable(kind: type[Module]) -> bool:
    """ComfyUI has no list of its networks' classes, so each is patched when it is first used."""
    original = kind.__call__
    if not hasattr(original, "is_replayable") and kind.__module__.startswith("comfy."):

        @functools.wraps(original)
        def call(self: Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not _replayers:
                return original(self, *args, **kwargs)
            if hasattr(self, "_forward") and _join_the_wrappers(kwargs.get("transformer_options")):
                return original(self, *args, **kwargs)
            return _replayers[-1].call(self, original, args, kwargs)

        call.is_replayable = True  # type: ignore[attr-defined]
        kind.__call__ = call  # type: ignore[method-assign]
    return hasattr(kind.__call__, "is_replayable")


def _join_the_wrappers(options: Any) -> bool:
    """A wrapper such as EasyCache decides at each step whether the network runs at all, so replay goes inside it.

    Returns whether there is one. `options` are the call's own, but the tables in them may be the model's.
    """
    tables = options.get("wrappers", {}) if type(options) is dict else {}
    if not any(tables.get(_AROUND_THE_NETWORK, {}).values()):
        return False
    options["wrappers"] = tables | {_AROUND_THE_NETWORK: tables[_AROUND_THE_NETWORK] | {__name__: [_innermost]}}
    return True


def _innermost(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """The replayer finds the options and a ControlNet's residuals by name, and wrappers pass them by position."""
    parameters = inspect.signature(executor.original).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if not _replayers or executor.idx + 1 < len(executor.wrappers) or len(args) > len(names):
        return executor(*args, **kwargs)
    named = dict(**dict(zip(names, args, strict=False)), **kwargs)
    return _replayers[-1].call(executor.class_obj, lambda _, **given: executor(**given), (), named)
