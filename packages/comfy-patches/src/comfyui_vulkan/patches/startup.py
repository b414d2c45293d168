"""Flags, folders and bundled nodes. These patches run before ComfyUI imports PyTorch, so this file must not."""

import gc
import json
import logging
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from comfyui_vulkan.patching import Editor


def begin_on_the_cpu(cli_args: ModuleType, edit: Editor) -> None:
    """ComfyUI probes its device while it is imported. Under --cpu that starts nothing of CUDA or ROCm."""
    if cli_args.args.cpu:
        edit.session.mode = "off"
    edit.set(cli_args.args, cpu=True)
    edit.set_present(cli_args.args, disable_cuda_malloc=True, async_offload=None, enable_dynamic_vram=False)
    logging.getLogger().addFilter(_is_not_about_the_probed_device)


def _is_not_about_the_probed_device(record: logging.LogRecord) -> bool:
    """The banner replaces these lines, which would name the CPU."""
    probed = ("Total VRAM", "Set vram state", "Device:")
    return not (record.module == "model_management" and str(record.msg).startswith(probed))


def create_model_folders(folder_paths: ModuleType, edit: Editor) -> None:
    """A new data folder shows where each kind of model goes, and ComfyUI keeps the configurations that it ships."""
    edit.expect(folder_paths, "folder_names_and_paths", "add_model_folder_path")
    if data := edit.session.data:
        folder_paths.add_model_folder_path("configs", str(edit.session.comfyui / "models" / "configs"))
        for name, (paths, _) in folder_paths.folder_names_and_paths.items():
            folder = data / "models" / name
            if str(folder) in paths and not folder.is_symlink():
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                except OSError:  # models may be mounted read-only
                    return


def add_model_tools(nodes: ModuleType, edit: Editor) -> None:
    """The modelutils nodes are there without a copy in custom_nodes."""
    edit.expect(nodes, "load_custom_node")

    @edit.wrap(nodes)
    async def init_builtin_extra_nodes(original: Any) -> list[str]:
        failed: list[str] = await original()
        if not await nodes.load_custom_node(str(_node_pack()), module_parent="comfy_extras"):
            failed.append("modelutils")
        return failed


def shorten_collections(nodes: ModuleType, edit: Editor) -> None:
    """ComfyUI collects garbage between prompts, and would walk the many objects that live as long as the process."""

    @edit.wrap(nodes)
    async def init_extra_nodes(original: Any, *args: Any, **kwargs: Any) -> Any:
        failed = await original(*args, **kwargs)
        gc.freeze()
        return failed


def list_example_workflows(manager: ModuleType, edit: Editor) -> None:
    """ComfyUI's template browser looks for a node pack's workflows only in custom_nodes."""
    edit.expect(manager, "CustomNodeManager", "web")

    @manager.web.middleware
    async def add_ours(request: Any, handler: Any) -> Any:
        response = await handler(request)
        if request.path not in ("/workflow_templates", "/api/workflow_templates"):
            return response
        names = sorted(path.stem for path in _node_pack().glob("example_workflows/*.json"))
        return manager.web.json_response(json.loads(response.text) | {"modelutils": names})

    @edit.wrap(manager.CustomNodeManager)
    def add_routes(original: Any, self: Any, routes: Any, webapp: Any, loadedModules: Any) -> None:
        webapp.middlewares.append(add_ours)
        original(self, routes, webapp, [*loadedModules, ("modelutils", str(_node_pack()))])


def _node_pack() -> Path:
    package = find_spec("modelutils")  # without importing it: ComfyUI's loader survives a failed import
    assert package and package.origin
    return Path(package.origin).with_name("nodes")
