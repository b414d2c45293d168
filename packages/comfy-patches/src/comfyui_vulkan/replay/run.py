"""One run of a sampler, under the watch and with a replayer. Its graphs end with it, as the watch does."""

import os
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType, ModuleType

from torch.nn import Module

from comfyui_vulkan.replay.replayer import Replayer
from comfyui_vulkan.replay.trust import Trust
from comfyui_vulkan.replay.watch import Watch

FEWEST_STEPS = 3
_MODES = ("auto", "always", "off")


def mode() -> str:
    chosen = os.environ.get("COMFYUI_VULKAN_REPLAY", "").strip().lower() or "auto"
    if chosen not in _MODES:
        raise ValueError(f"COMFYUI_VULKAN_REPLAY must be auto, always or off, not {chosen!r}")
    return chosen


@contextmanager
def replaying(
    networks: Sequence[Module], steps: int, root: FrameType, reasons: MutableMapping[str, str]
) -> Iterator[Replayer | None]:
    """Yields None, and adds to `reasons`, where nothing can be replayed. `root` is the frame that waits for the run."""
    utils, folder_paths = sys.modules["comfy.utils"], sys.modules.get("folder_paths")
    comfyui = str(Path(utils.__file__ or "").parents[1])
    trust = Trust(comfyui, folder_paths.get_folder_paths("custom_nodes") if folder_paths else ())
    watch = Watch(trust, _mutators(utils), root)
    del root  # which refers to this frame, so that its models would wait for the garbage collector
    if mode() == "off":
        obstacle = "COMFYUI_VULKAN_REPLAY is off"
    elif mode() == "auto" and steps < FEWEST_STEPS:
        obstacle = f"there are fewer than {FEWEST_STEPS} steps"
    elif not watch.start():
        obstacle = "a debugger, a profiler or another sampler is running"
    else:
        poll = sys.modules["comfy.model_management"].throw_exception_if_processing_interrupted
        replayer = Replayer(watch, trust, poll, mode() == "always", reasons)
        try:
            yield replayer
        finally:
            watch.stop()
            replayer.finish()
        return
    for network in networks:
        reasons.setdefault(type(network).__name__, obstacle)
    yield None


def _mutators(utils: ModuleType) -> dict[CodeType, Callable[[FrameType], bool]]:
    """Through these ComfyUI loads, offloads and patches layers, as it does between steps for a scheduled LoRA."""

    def differs(frame: FrameType) -> bool:
        given = frame.f_locals
        return vars(given["self"]).get(given["name"], given) is not given["value"]

    always = (Module.__delattr__, Module._apply, Module.register_parameter, Module.register_buffer, utils.copy_to_param)
    return {Module.__setattr__.__code__: differs} | {function.__code__: lambda _: True for function in always}
