"""A lost device or a failing kernel costs time, not the prompt: it runs again, in the end on the CPU."""

import gc
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from comfyui_vulkan.log import log
from comfyui_vulkan.patches.device import gpu_state
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.selection import Selection
from comfyui_vulkan.session import Session
from comfyui_vulkan.vulkan import vk
from vk_runtime import DeviceLost, VulkanError


def keep_worker_alive(management: ModuleType, edit: Editor) -> None:
    """ComfyUI calls these between prompts, where an exception ends its worker thread. The next prompt recovers."""
    for name in ("soft_empty_cache", "unload_all_models"):

        @edit.wrap(management, name)
        def tidy(original: Any, *args: Any, **kwargs: Any) -> None:
            with suppress(VulkanError):
                original(*args, **kwargs)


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


class Recovery:
    def __init__(self, execution: ModuleType, session: Session) -> None:
        self.management = execution.comfy.model_management
        self._execution = execution
        self._session = session
        self._strikes: Counter[str] = Counter()

    def run(self, executor: Any, prompt: Callable[[], None]) -> None:
        remedies = ["on a fresh device", "on the CPU, which is slow"]
        while remedies and not self.management.cpu_mode():
            try:
                return prompt()
            except VulkanError as error:
                lost = isinstance(error, DeviceLost)
                remedy = (None if lost else self._strike(error)) or remedies.pop(0)
                event = "The GPU was lost" if lost else "A kernel failed"
                log.warning("%s (%s). Running the prompt again %s.", event, error, remedy)
            self._session.recomputed["the whole prompt"] += 1
            self._forget_models(executor)
            self._open_fresh_device()
        if self.management.cpu_mode():
            return prompt()
        self._use_cpu()
        try:
            prompt()
        finally:
            self._forget_models(executor)  # they were loaded for the CPU, and would stay there
            vars(self.management).update(gpu_state(self.management))

    def _strike(self, error: VulkanError) -> str | None:
        """Counts a failure against its kind of kernel, and returns what is tried next, if anything."""
        kind = error.kind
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

    def _forget_models(self, executor: Any) -> None:
        """Drops every model and cached result without reading anything back."""
        for loaded in self.management.current_loaded_models:
            if loaded.model_finalizer is not None:
                loaded.model_finalizer.detach()
        self.management.current_loaded_models.clear()
        executor.caches = self._execution.CacheSet(cache_type=executor.cache_type, cache_args=executor.cache_args)
        gc.collect()

    def _open_fresh_device(self) -> None:
        try:
            vk.reset()
            vk.mem_get_info()
            self._session.selection.restrict()
        except VulkanError as error:
            log.warning("The GPU cannot be opened again, so the CPU takes over until ComfyUI restarts: %s", error)
            self._session.selection = Selection(why_cpu=f"the GPU was lost and cannot be opened again: {error}")
            self._use_cpu()

    def _use_cpu(self) -> None:
        management = self.management
        vars(management).update(cpu_state=management.CPUState.CPU, vram_state=management.VRAMState.DISABLED)


def _gpu_failure(error: BaseException | None) -> VulkanError | None:
    """Finds it also behind an error that a node raised in its place. Another attempt cannot mend a lack of RAM."""
    while error is not None and not isinstance(error, VulkanError):
        error = error.__cause__ or error.__context__
    return None if isinstance(error, MemoryError) else error
