"""Lets ComfyUI tile a VAE pass that does not fit in VRAM."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from comfyui_vulkan.patching import Editor
from comfyui_vulkan.vulkan import vk


def tile_when_vram_is_full(sd: ModuleType, edit: Editor) -> None:
    """ComfyUI tiles after an out-of-memory error, which the runtime would otherwise avoid by using host memory."""
    edit.expect(sd.VAE, "throw_exception_if_invalid")
    for method in ("decode", "encode"):

        @edit.wrap(sd.VAE, method)
        def run(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
            self.throw_exception_if_invalid()
            with _in_vram_until_full(self.first_stage_model, original.__name__):
                return original(self, *args, **kwargs)


@contextmanager
def _in_vram_until_full(network: torch.nn.Module, method: str) -> Iterator[None]:
    """The first pass that does not fit raises. Later ones are the tiles, which must not fail, so they may spill."""
    run = getattr(network, method)
    own = vars(network).get(method)  # a custom node may have put its own there
    tiling = False

    def attempt(*args: Any, **kwargs: Any) -> Any:
        nonlocal tiling
        if tiling:
            return run(*args, **kwargs)
        try:
            with vk.vram_only():
                return run(*args, **kwargs)
        except torch.OutOfMemoryError:
            tiling = True
            raise

    vars(network)[method] = attempt
    try:
        yield
    finally:
        del vars(network)[method]
        if own is not None:
            vars(network)[method] = own
