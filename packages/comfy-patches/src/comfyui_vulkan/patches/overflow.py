"""No black pictures: a pass that overflows fp16 is computed again in a wider type, which the model then keeps."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from comfyui_vulkan.log import log
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.promotion import Promotion
from comfyui_vulkan.session import Session
from vk_runtime import VulkanError

# Reading a step's result drains the GPU's queue, which costs a millisecond or two.
SECONDS_BETWEEN_CHECKS = 1.0

_widened: WeakKeyDictionary[Any, torch.dtype] = WeakKeyDictionary()  # by model


class NotFinite(ArithmeticError):
    """A model returned inf or NaN."""


def guard_sampling(samplers: ModuleType, edit: Editor) -> None:
    """A latent never recovers from inf or NaN, so not every step needs checking. Sampling restarts from its seed."""
    session = edit.session
    edit.expect(samplers.comfy.model_patcher.ModelPatcher, "set_model_compute_dtype", "get_model_object")

    @edit.wrap(samplers.CFGGuider)
    def sample(
        original: Any,
        self: Any,
        noise: Any,
        latent_image: Any,
        sampler: Any,
        sigmas: torch.Tensor,
        denoise_mask: Any,
        callback: Callable[..., Any] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        random_state = torch.get_rng_state()

        def attempt() -> Any:
            torch.set_rng_state(random_state)
            checking = _checking(callback, session)
            return original(self, noise, latent_image, sampler, sigmas, denoise_mask, checking, *args, **kwargs)

        def run() -> Any:
            try:
                return attempt()
            except RuntimeError as error:
                dtype = _widened.get(self.model_patcher.model)
                if dtype is None or isinstance(error, VulkanError | torch.OutOfMemoryError):
                    raise
            with Promotion(dtype):  # slow, so only for a model that cannot do without
                return attempt()

        def widen() -> torch.dtype | None:
            patcher, widened = self.model_patcher, None
            dtype = wider(patcher.model.model_config.supported_inference_dtypes)
            for control in _control_nets(self.original_conds):
                control.cleanup()  # drops its hint in fp16
                if (control.manual_cast_dtype or control.control_model.dtype) == torch.float16:
                    control.manual_cast_dtype = widened = dtype
                    control.control_model_wrapped.set_model_compute_dtype(dtype)
            if (patcher.get_model_object("manual_cast_dtype") or patcher.model_dtype()) == torch.float16:
                patcher.set_model_compute_dtype(widened := dtype)
            if widened:
                _widened[patcher.model] = widened
            return widened

        return finite_result(run, widen, latent_image, describe("diffusion model", self.model_patcher), session)


def _control_nets(conditionings: dict[str, list[dict[str, Any]]]) -> Iterator[Any]:
    """Those that are models of their own. An adapter computes in fp32."""
    for entry in itertools.chain(*conditionings.values()):
        control = entry.get("control")
        while control is not None:
            if hasattr(control, "control_model_wrapped"):
                yield control
            control = control.previous_controlnet


def finite_result(
    run: Callable[[], Any], widen: Callable[[], torch.dtype | None], source: Any, model: str, session: Session
) -> Any:
    """Repeats `run` for as long as its result is not finite and `widen` finds a wider type."""
    while True:
        try:
            result = run()
            finite = _is_finite(result)
        except NotFinite:
            finite = False
        session.check_files()
        if finite:
            return result
        if not _is_finite(source):
            raise NotFinite(f"The input of the {model} holds inf or NaN. The node before it is at fault.")
        dtype = widen()
        if dtype is None:
            raise NotFinite(
                f"The {model} returned inf or NaN, and fp16 overflow is not the cause. "
                "Its file, a LoRA or a ControlNet may be damaged, or a strength or CFG value far too high."
            )
        log.warning("The %s returned inf or NaN in fp16. Computing it again in %s.", model, dtype)
        session.recomputed[model] += 1


def wider(supported: Sequence[torch.dtype]) -> torch.dtype:
    """bf16 has the range but less precision, so it serves only models that were made for it."""
    return torch.bfloat16 if supported[0] == torch.bfloat16 else torch.float32


def _checking(callback: Callable[..., Any] | None, session: Session) -> Callable[..., Any]:
    """Adds to a sampler's callback a check of the first step, and of later ones now and then."""
    due = 0.0

    def check(step: int, denoised: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal due
        if time.monotonic() >= due:
            session.check_files()
            if not _is_finite(denoised):
                raise NotFinite
            due = time.monotonic() + SECONDS_BETWEEN_CHECKS
        return callback(step, denoised, *args, **kwargs) if callback else None

    return check


def _is_finite(value: Any) -> bool:
    parts = value.unbind() if getattr(value, "is_nested", False) else [value]
    return all(part.sum(dtype=torch.float32).cpu().isfinite() for part in parts if torch.is_tensor(part))


def describe(role: str, patcher: Any) -> str:
    """For example "VAE AutoencoderKL (dreamshaper.safetensors)"."""
    name = f"{role} {type(patcher.model).__name__}"
    loader = getattr(patcher, "cached_patcher_init", None)  # (function, arguments), where a stock loader made it
    path = next(iter(loader[1]), None) if loader else None
    return f"{name} ({Path(path).name})" if isinstance(path, str) else name
