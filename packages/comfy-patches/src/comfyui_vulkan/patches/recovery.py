"""A lost device, a failing kernel or a lack of memory costs only time: the node runs again, at last on the CPU.

The prompt goes on where it was. A finished node runs again only if its result was a model or a tensor on a GPU that
has been reset, and is still needed. A node that saves something, or that is paid for, never runs twice.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from comfyui_vulkan import results
from comfyui_vulkan.log import log
from comfyui_vulkan.patches.device import cpu_state, gpu_state, on_cpu
from comfyui_vulkan.patching import Editor
from comfyui_vulkan.selection import Selection
from comfyui_vulkan.session import Session
from comfyui_vulkan.vulkan import vk
from vk_runtime import DeviceLost, OutOfHostMemory, VulkanError, calibration

SHORTAGES = (OutOfHostMemory, torch.OutOfMemoryError)
ON_THE_CPU = "on the CPU, which is slow"


def resume_after_failure(execution: ModuleType, edit: Editor) -> None:
    edit.expect(execution, "CacheSet")
    edit.expect(execution.ExecutionResult, "PENDING", "FAILURE")
    edit.expect(execution.ExecutionList, "add_strong_link")
    edit.expect(execution.nodes, "NODE_CLASS_MAPPINGS")
    edit.expect(execution.comfy.model_management, "current_loaded_models", "cleanup_models")
    recovery = Recovery(execution, edit.session)

    @edit.wrap(execution.PromptExecutor, "execute_async")
    async def execute_prompt(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return await original(self, *args, **kwargs)
        finally:
            if results.is_idle(self):
                recovery.end_prompts(self)

    @edit.wrap(execution, "execute")
    async def execute_node(
        original: Any,
        server: Any,
        dynprompt: Any,
        caches: Any,
        current_item: str,
        extra_data: Any,
        executed: set[str],
        prompt_id: str,
        execution_list: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        turn = Turn(execution, prompt_id, dynprompt, caches, current_item, execution_list)
        if refusal := recovery.admit(turn, executed):
            return results.failure(execution, dynprompt, current_item, refusal)
        leading = server, dynprompt, caches, current_item, extra_data, executed, prompt_id, execution_list
        try:
            outcome = await original(*leading, *args, **kwargs)
        except (VulkanError, *SHORTAGES) as error:  # ComfyUI prints the failed node's inputs, which may be lost
            outcome = results.failure(execution, dynprompt, current_item, error)
        if outcome[0] is execution.ExecutionResult.FAILURE and recovery.recover(turn, outcome[-1]):
            return execution.ExecutionResult.PENDING, None, None
        return outcome


@dataclass(frozen=True)
class Turn:
    """A node that is about to run, or has just failed, within its prompt."""

    execution: ModuleType
    prompt_id: str
    dynprompt: Any
    caches: Any
    node_id: str
    schedule: Any

    @property
    def title(self) -> str:
        return f"{self.dynprompt.get_node(self.node_id)['class_type']} #{self.node_id}"

    def declares(self, node_id: str, *flags: str) -> bool:
        kind = self.execution.nodes.NODE_CLASS_MAPPINGS[self.dynprompt.get_node(node_id)["class_type"]]
        return any(getattr(kind, flag, False) for flag in flags)

    def has_effects(self, node_id: str) -> bool:
        return self.declares(node_id, "OUTPUT_NODE", "API_NODE")


@dataclass
class _Prompt:
    """What lasts for one prompt."""

    second_chance: bool = True
    event: str | None = None
    kept: dict[str, Any] = field(default_factory=dict)
    """Results of nodes with effects that other nodes were made from. ComfyUI's cache may drop them at any time."""


class _CacheWithKept:
    """Tells ComfyUI's scheduler that the kept results are cached."""

    def __init__(self, cache: Any, kept: dict[str, Any]) -> None:
        self._cache, self._kept = cache, kept

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def get_local(self, node_id: str) -> Any:
        return self._cache.get_local(node_id) or self._kept.get(node_id)


class Recovery:
    def __init__(self, execution: ModuleType, session: Session) -> None:
        self._management = execution.comfy.model_management
        self._execution = execution
        self._session = session
        self._strikes: Counter[str] = Counter()
        self._prompts: defaultdict[str, _Prompt] = defaultdict(_Prompt)
        self._leave_cpu: Callable[[], None] | None = None
        self._in_doubt = False
        self._distrust_models = False  # a shortage can cut an upload short, and that weight would fail every prompt

    def admit(self, turn: Turn, executed: set[str]) -> Exception | None:
        """Returns why the node must not run."""
        prompt, node_id = self._prompts[turn.prompt_id], turn.node_id
        repeats = prompt.event and node_id in executed and turn.caches.outputs.get_local(node_id) is None
        if repeats and turn.has_effects(node_id):
            return RuntimeError(
                f"{prompt.event}, and with that the result of {turn.title}. That node saves something or is paid "
                "for, so it is not run a second time. Queue the prompt again."
            )
        for source, entry in getattr(turn.schedule, "execution_cache", {}).get(node_id, {}).items():
            if entry is not None and turn.has_effects(source) and not turn.declares(node_id, "OUTPUT_NODE"):
                prompt.kept[source] = entry
        return None

    def recover(self, turn: Turn, error: BaseException | None) -> bool:
        """Returns whether the node is to run again."""
        if on_cpu(self._management) or (failure := _gpu_failure(error)) is None:
            return False
        prompt = self._prompts[turn.prompt_id]
        shortage, lost = isinstance(failure, SHORTAGES), isinstance(failure, DeviceLost)
        prompt.event = "Memory ran out" if shortage else "The GPU was lost" if lost else "A kernel failed"
        remedy = None if shortage or lost else self._strike(failure)
        if remedy is None and prompt.second_chance:
            remedy, prompt.second_chance = "as it was" if shortage else "on a fresh device", False
        again = not turn.declares(turn.node_id, "API_NODE")
        plan = f"Running {turn.title} again {remedy or ON_THE_CPU}" if again else f"{turn.title} is paid for, and stops"
        log.warning("%s (%s). %s.", prompt.event, failure, plan)
        results.release_frames(error)
        reset = not shortage or self._distrust_models
        if reset:
            self._open_fresh_device()
        try:
            if reset:
                self._drop_gpu_results(turn)
            if again and remedy is None and not on_cpu(self._management):
                self._enter_cpu(turn)
        except Exception as misfit:
            log.warning("This ComfyUI's prompts cannot be resumed: %r", misfit)
            self._in_doubt, again = True, False
        gc.collect()
        self._management.soft_empty_cache()
        if again:
            self._session.recomputed[f"node {turn.title}"] += 1
        if on_cpu(self._management):
            self._session.on_cpu = prompt.event
        return again

    def end_prompts(self, executor: Any) -> None:
        """Prompts that overlap share their device and their models, so this waits for the last of them."""
        leave_cpu, in_doubt = self._leave_cpu, self._in_doubt
        self._leave_cpu, self._in_doubt = None, False
        self._prompts.clear()
        self._distrust_models = leave_cpu is not None
        if leave_cpu:
            leave_cpu()
        if in_doubt:
            results.forget_all(self._execution, executor)

    def _strike(self, error: BaseException) -> str | None:
        """Counts a failure against its kind of kernel, and returns what is tried next, if anything."""
        kind = getattr(error, "kind", None)
        if kind is None or kind == "copy":  # the CPU fallback itself needs copies
            return None
        self._strikes[kind] += 1
        match self._strikes[kind]:
            case 1:
                return "as it was"
            case 2:
                self._session.selection.condemn(kind, dropped=dict.fromkeys(calibration.DROPPABLE, "it failed twice"))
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
            vars(self._management).update(cpu_state(self._management))

    def _drop_gpu_results(self, turn: Turn) -> None:
        """Schedules their nodes again, where a node that has yet to run needs them."""
        schedule, kept = turn.schedule, self._prompts[turn.prompt_id].kept
        results.forget_loaded_models(self._management)
        results.evict(turn.caches, results.needs_gpu)
        for source in [source for source, entry in kept.items() if results.needs_gpu(entry)]:
            del kept[source]
        schedule.output_cache = _CacheWithKept(turn.caches.outputs, kept)
        links = [(*link, target) for target, inputs in schedule.execution_cache.items() for link in inputs.items()]
        for source, entry, target in links:
            if results.needs_gpu(entry):
                schedule.add_strong_link(source, 0, target)

    def _enter_cpu(self, turn: Turn) -> None:
        """Models belong to the device that they were loaded for, so the GPU's are set aside until the prompt ends."""
        management, outputs = self._management, turn.caches.outputs
        entries = {node_id: outputs.get_local(node_id) for node_id in turn.dynprompt.get_original_prompt()}
        entries = {node_id: entry for node_id, entry in entries.items() if results.needs_gpu(entry)}
        loaded_models = management.current_loaded_models.copy()
        management.current_loaded_models.clear()

        def leave_cpu() -> None:
            vars(management).update(gpu_state(management))
            results.forget_loaded_models(management)
            results.evict(turn.caches, results.has_model)
            for node_id, entry in entries.items():
                outputs.set_local(node_id, entry)
            management.current_loaded_models[:] = loaded_models
            gc.collect()
            management.cleanup_models()

        self._drop_gpu_results(turn)
        self._leave_cpu = leave_cpu
        vars(management).update(cpu_state(management))


def _gpu_failure(error: BaseException | None) -> BaseException | None:
    """Finds it also behind an error that a node raised in its place."""
    while isinstance(error, Exception) and not isinstance(error, (VulkanError, *SHORTAGES)):
        error = error.__cause__ or error.__context__
    return error if isinstance(error, Exception) else None
