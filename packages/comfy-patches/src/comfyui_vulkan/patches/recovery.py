"""A lost device, a failing kernel or a lack of memory costs only time: the prompt runs again, at last on the CPU."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from comfyui_vulkan.log import log
from comfyui_vulkan.patches.device import gpu_state
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.selection import Selection
from comfyui_vulkan.session import Session
from comfyui_vulkan.vulkan import vk
from vk_runtime import DeviceLost, OutOfHostMemory, VulkanError

SHORTAGES = (OutOfHostMemory, torch.OutOfMemoryError)
ON_THE_CPU = "on the CPU, which is slow"


def rerun_after_failure(execution: ModuleType, edit: Editor) -> None:
    edit.expect(execution, "CacheSet")
    recovery = Recovery(execution, edit.session)

    @edit.wrap(execution.PromptExecutor)
    def handle_execution_error(
        original: Any, self: Any, prompt_id: str, prompt: Any, current_outputs: Any, executed: Any, error: Any, ex: Any
    ) -> None:
        """Keeps a failure of the GPU from the user, as there is always something left to try."""
        if not recovery.management.cpu_mode() and (failure := _gpu_failure(ex)):
            raise failure
        original(self, prompt_id, prompt, current_outputs, executed, error, ex)

    @edit.wrap(execution.PromptExecutor)
    def execute(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        recovery.run(self, lambda: original(self, *args, **kwargs))


def forget_models(execution: ModuleType, executor: Any) -> None:
    """Drops every model and cached result without reading anything back."""
    loaded_models = execution.comfy.model_management.current_loaded_models
    for loaded in loaded_models:
        if loaded.model_finalizer is not None:
            loaded.model_finalizer.detach()
    loaded_models.clear()
    executor.caches = _empty_caches(execution, executor)
    gc.collect()


def _empty_caches(execution: ModuleType, executor: Any) -> Any:
    return execution.CacheSet(cache_type=executor.cache_type, cache_args=executor.cache_args)


class Recovery:
    def __init__(self, execution: ModuleType, session: Session) -> None:
        self.management = execution.comfy.model_management
        self._execution = execution
        self._session = session
        self._strikes: Counter[str] = Counter()
        self._last_was_on_cpu = False

    def run(self, executor: Any, prompt: Callable[[], None]) -> None:
        # A shortage can cut an upload short, and that weight would fail every later prompt.
        distrust_models, self._last_was_on_cpu = self._last_was_on_cpu, False
        second_chance = True
        while not self.management.cpu_mode():
            try:
                return prompt()
            except (VulkanError, *SHORTAGES) as error:
                shortage, lost = isinstance(error, SHORTAGES), isinstance(error, DeviceLost)
                remedy = None if shortage or lost else self._strike(error)
                if remedy is None and second_chance:
                    remedy, second_chance = "as it was" if shortage else "on a fresh device", False
                event = "Memory ran out" if shortage else "The GPU was lost" if lost else "A kernel failed"
                log.warning("%s (%s). Running the prompt again %s.", event, error, remedy or ON_THE_CPU)
            self._session.recomputed["the whole prompt"] += 1
            if shortage and not distrust_models:
                gc.collect()
                self.management.soft_empty_cache()
            else:
                forget_models(self._execution, executor)
                self._open_fresh_device()
            if remedy is None and not self.management.cpu_mode():
                self._last_was_on_cpu = True
                with self._on_the_cpu(executor):
                    return prompt()
        return prompt()

    def _strike(self, error: Exception) -> str | None:
        """Counts a failure against its kind of kernel, and returns what is tried next, if anything."""
        kind = getattr(error, "kind", None)
        if kind is None or kind == "copy":  # the CPU fallback itself needs copies
            return None
        self._strikes[kind] += 1
        match self._strikes[kind]:
            case 1:
                return "as it was"
            case 2:
                self._session.selection.condemn(kind, matrix_fault="it failed twice")
                return f"with portable {kind} kernels"
            case 3:
                self._session.selection.condemn(kind, fault="it failed three times")
                return f"with {kind} kernels switched off until ComfyUI restarts"
        return None

    def _open_fresh_device(self) -> None:
        try:
            vk.reset()
            vk.mem_get_info()
            self._session.selection.restrict()
        except VulkanError as error:
            log.warning("The GPU cannot be opened again, so the CPU takes over until ComfyUI restarts: %s", error)
            self._session.selection = Selection(why_cpu=f"the GPU was lost and cannot be opened again: {error}")
            self._use_cpu()

    @contextmanager
    def _on_the_cpu(self, executor: Any) -> Iterator[None]:
        """Models belong to the device that they were loaded for, so the GPU's are set aside meanwhile."""
        loaded_models = self.management.current_loaded_models
        kept_models, kept_caches = loaded_models.copy(), executor.caches
        loaded_models.clear()
        executor.caches = _empty_caches(self._execution, executor)
        self._use_cpu()
        try:
            yield
        finally:
            forget_models(self._execution, executor)
            loaded_models[:], executor.caches = kept_models, kept_caches
            self.management.cleanup_models()
            vars(self.management).update(gpu_state(self.management))

    def _use_cpu(self) -> None:
        management = self.management
        vars(management).update(cpu_state=management.CPUState.CPU, vram_state=management.VRAMState.DISABLED)


def _gpu_failure(error: BaseException | None) -> BaseException | None:
    """Finds it also behind an error that a node raised in its place."""
    while error is not None and not isinstance(error, (VulkanError, *SHORTAGES)):
        error = error.__cause__ or error.__context__
    return error
