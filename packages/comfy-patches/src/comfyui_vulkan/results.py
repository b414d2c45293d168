"""The results of nodes, as ComfyUI's executor caches them."""

import gc
import traceback
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch

Test = Callable[[Any], bool]


def failure(execution: ModuleType, dynprompt: Any, node_id: str, error: BaseException) -> tuple[Any, ...]:
    """What `execution.execute` returns for a node that raised `error`."""
    details = {
        "node_id": dynprompt.get_real_node_id(node_id),
        "exception_message": str(error),
        "exception_type": type(error).__name__,
        "traceback": traceback.format_tb(error.__traceback__),
        "current_inputs": {},
    }
    return execution.ExecutionResult.FAILURE, details, error


def release_frames(error: BaseException | None) -> None:
    """An exception keeps alive every tensor of the calls that it ended."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def needs_gpu(value: Any) -> bool:
    """Whether it holds a tensor on the GPU, or a model that was loaded for it."""

    def is_ours(part: Any) -> bool:
        device = part.device if isinstance(part, torch.Tensor) else part
        return isinstance(device, torch.device) and device.type == "vk"

    return _holds(value, is_ours)


def has_model(value: Any) -> bool:
    return _holds(value, lambda part: isinstance(part, torch.nn.Module | torch.device))


def _holds(value: Any, wanted: Test) -> bool:
    """Looks through all that an object refers to, whatever its class, short of code and its globals."""
    waiting, seen = [value], set()
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen.add(id(part))
        if wanted(part):
            return True
        if isinstance(part, FunctionType):
            waiting += [part.__closure__, part.__defaults__]
        elif not isinstance(part, torch.Tensor | ModuleType | type):
            waiting += gc.get_referents(part)
    return False


def evict(caches: Any, unwanted: Test) -> None:
    """Drops results, of earlier prompts too, and nodes that keep such things themselves."""
    waiting = list(caches.all)
    while waiting:
        cache = waiting.pop()
        entries = getattr(cache, "cache", {})  # under --cache-none there are none
        for key in [key for key, entry in entries.items() if unwanted(entry)]:
            del entries[key]
        waiting += getattr(cache, "subcaches", {}).values()


def forget_loaded_models(management: ModuleType) -> None:
    """Unlike unloading, this reads nothing back."""
    for loaded in management.current_loaded_models:
        if loaded.model_finalizer is not None:
            loaded.model_finalizer.detach()
    management.current_loaded_models.clear()


def is_idle(executor: Any) -> bool:
    """Before or after a prompt. Later releases start another while one waits for a remote node, on the same caches."""
    return not getattr(executor, "runs", None)


def forget_all(execution: ModuleType, executor: Any) -> None:
    executor.caches = execution.CacheSet(cache_type=executor.cache_type, cache_args=executor.cache_args)
    gc.collect()
    execution.comfy.model_management.unload_all_models()  # those that node packs hold
