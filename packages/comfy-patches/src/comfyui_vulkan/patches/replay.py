"""A step is thousands of operators, for whose Python a quick GPU waits. Later steps replay an earlier one."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch.nn import Module

from comfyui_vulkan.patching import Editor
from comfyui_vulkan.replay.replayer import Replayer
from comfyui_vulkan.replay.trust import Trust
from comfyui_vulkan.replay.watch import Watch

FEWEST_STEPS = 3
_AROUND_THE_NETWORK = "diffusion_model"  # ComfyUI's WrappersMP.DIFFUSION_MODEL
_MODES = ("auto", "always", "off")
_replayers: list[Replayer] = []
"""That of the sampler which is running. ComfyUI's threads for several GPUs use it too."""


def _mode() -> str:
    mode = os.environ.get("COMFYUI_VULKAN_REPLAY", "").strip().lower() or "auto"
    if mode not in _MODES:
        raise ValueError(f"COMFYUI_VULKAN_REPLAY must be auto, always or off, not {mode!r}")
    return mode


def replay_while_sampling(samplers: ModuleType, edit: Editor) -> None:
    """Graphs end with the sampler's run, as only that long is the process watched."""
    _mode()
    poll = samplers.comfy.model_management.throw_exception_if_processing_interrupted
    mutators, reasons = _mutators(samplers.comfy.utils), edit.session.not_replayed
    comfyui = str(Path(samplers.__file__ or "").parents[1])

    @edit.wrap(samplers.KSAMPLER)
    def sample(original: Any, self: Any, model_wrap: Any, sigmas: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, self, model_wrap, sigmas, *args, **kwargs)
        networks, mode = list(_networks(model_wrap)), _mode()
        if sigmas.device.type != "vk":
            return run()
        folder_paths = sys.modules.get("folder_paths")
        trust = Trust(comfyui, folder_paths.get_folder_paths("custom_nodes") if folder_paths else ())
        watch = Watch(trust, mutators, sys._getframe())
        if mode == "off":
            obstacle = "COMFYUI_VULKAN_REPLAY is off"
        elif mode == "auto" and len(sigmas) <= FEWEST_STEPS:
            obstacle = f"there are fewer than {FEWEST_STEPS} steps"
        elif not watch.start():
            obstacle = "a debugger, a profiler or another sampler is running"
        else:
            for network in networks:
                if not _make_replayable(type(network)):
                    reasons.setdefault(type(network).__name__, "it is a custom node's model")
            _replayers.append(replayer := Replayer(watch, trust, poll, mode == "always", reasons))
            try:
                return run()
            finally:
                watch.stop()
                _replayers.remove(replayer)
                replayer.finish()
        for network in networks:
            reasons.setdefault(type(network).__name__, obstacle)
        return run()


def _mutators(utils: ModuleType) -> dict[CodeType, Callable[[FrameType], bool]]:
    """Through these ComfyUI loads, offloads and patches layers, as it does between steps for a scheduled LoRA."""

    def differs(frame: FrameType) -> bool:
        given = frame.f_locals
        return vars(given["self"]).get(given["name"], given) is not given["value"]

    always = (Module.__delattr__, Module._apply, Module.register_parameter, Module.register_buffer, utils.copy_to_param)
    return {Module.__setattr__.__code__: differs} | {function.__code__: lambda _: True for function in always}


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
