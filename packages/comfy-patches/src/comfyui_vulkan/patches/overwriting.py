"""No picture is made from a file that changed after it was loaded. The next prompt loads the new one."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from comfyui_vulkan import mapped_files, results
from comfyui_vulkan.log import log
from comfyui_vulkan.mapped_files import MappedFile
from comfyui_vulkan.patching import Editor

NAME = "overwriting:watch_files"


def watch_files(execution: ModuleType, edit: Editor) -> None:
    edit.expect(execution, "CacheSet")
    edit.expect(execution.ExecutionResult, "FAILURE")
    edit.expect(execution.DynamicPrompt, "all_node_ids", "get_node", "get_real_node_id")
    edit.expect(execution.comfy.model_management, "unload_all_models")
    spoilt: list[MappedFile] = []

    @edit.wrap(execution.PromptExecutor, "execute_async")
    async def execute_prompt(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if results.is_idle(self) and (changed := list(dict.fromkeys([*spoilt, *mapped_files.changed()]))):
            log.info("%s has changed on disk, so the models are loaded again.", changed[0].path)
            results.forget_all(execution, self)
            mapped_files.abandon(changed)
            spoilt.clear()
        return await original(self, *args, **kwargs)

    @edit.wrap(execution, "execute")
    async def execute_node(
        original: Any, server: Any, dynprompt: Any, caches: Any, current_item: str, *args: Any, **kwargs: Any
    ) -> Any:
        def check() -> None:
            for file in mapped_files.changed():
                if _may_be_used(file, dynprompt):
                    spoilt.append(file)
                    raise file.error()

        try:
            check()
            edit.session.check_files = check
            with mapped_files.holding() as new:
                outcome = await original(server, dynprompt, caches, current_item, *args, **kwargs)
                check()  # if the node has failed, this is why
            # A node that another has expanded into is missing from the later prompts that use its result.
            for file in new if dynprompt.get_real_node_id(current_item) == current_item else ():
                file.chosen_by = next(filter(file.path.endswith, _texts(dynprompt, current_item)), None)
        except mapped_files.FileChanged as error:
            log.error("%s", error)
            outcome = results.failure(execution, dynprompt, current_item, error)
        finally:
            edit.session.check_files = lambda: None
        return outcome

    mapped_files.catch_bus_errors()


def _may_be_used(file: MappedFile, dynprompt: Any) -> bool:
    """A prompt is spared by a change to another's file, such as the LoRA that a trainer keeps saving."""
    if file.faulted or file.chosen_by is None:
        return True
    return any(file.chosen_by in _texts(dynprompt, node_id) for node_id in dynprompt.all_node_ids())


def _texts(dynprompt: Any, node_id: str) -> Iterator[str]:
    inputs = dynprompt.get_node(node_id)["inputs"].values()
    return (value for value in inputs if isinstance(value, str) and "." in value)
