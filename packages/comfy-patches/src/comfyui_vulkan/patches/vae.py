"""A VAE pass is tiled if it does not fit in VRAM, and computed again in a wider type if it overflows fp16."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch

from comfyui_vulkan.patches.overflow import describe, finite_result, wider
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.vulkan import vk


def guard_vae(sd: ModuleType, edit: Editor) -> None:
    management = sd.model_management
    edit.expect(sd.VAE, "throw_exception_if_invalid")

    def widen(vae: Any) -> torch.dtype | None:
        if vae.vae_dtype != torch.float16:
            return None
        others = [loaded for loaded in management.current_loaded_models if loaded.model is not vae.patcher]
        management.free_memory(float("inf"), vae.device, others)
        vae.vae_dtype = wider(vae.working_dtypes)
        vae.first_stage_model.to(vae.vae_dtype)
        vae.size, vae.patcher.size = None, 0  # measured again when next asked for
        return vae.vae_dtype

    def guard(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        self.throw_exception_if_invalid()
        method, source = original.__name__, next(iter((*args, *kwargs.values())))

        def run() -> Any:
            with nullcontext() if "tiled" in method else _in_vram_until_full(self.first_stage_model, method):
                return original(self, *args, **kwargs)

        return finite_result(run, lambda: widen(self), source, describe("VAE", self.patcher), edit.session)

    for name in ("decode", "decode_tiled", "encode", "encode_tiled"):
        with edit.optional():
            edit.wrap(sd.VAE, name)(guard)


@contextmanager
def _in_vram_until_full(network: torch.nn.Module, method: str) -> Iterator[None]:
    """ComfyUI tiles after an out-of-memory error, which the runtime would otherwise avoid by using host memory.

    The first pass that does not fit raises. Later ones are the tiles, which must not fail, so they may spill.
    """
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
