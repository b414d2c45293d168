"""Flags, folders and bundled nodes. These patches run before ComfyUI imports PyTorch, so this file must not."""

import gc
import logging
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from comfyui_vulkan import model_paths
from comfyui_vulkan.log import PREFIX, log
from comfyui_vulkan.patching import Editor, patch_loaded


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


def arrange_model_folders(folder_paths: ModuleType, edit: Editor) -> None:
    if data := edit.session.data:
        model_paths.create_folders(folder_paths, data)
        model_paths.add_comfyui_folder(folder_paths, edit.session.comfyui)


def read_model_paths(extra_config: ModuleType, edit: Editor) -> None:
    """We parse extra_model_paths.yaml. ComfyUI still turns its sections into search paths."""
    parser = SimpleNamespace(**vars(extra_config.yaml))
    edit.set(extra_config, yaml=parser)

    @edit.wrap(extra_config)
    def load_extra_path_config(original: Any, yaml_path: str) -> None:
        try:
            sections = model_paths.read_sections(yaml_path)
        except model_paths.BadModelPaths as error:
            raise SystemExit(f"{PREFIX} {error}") from None
        parser.safe_load = lambda _: sections
        original(yaml_path)


def finish_loading_nodes(nodes: ModuleType, edit: Editor) -> None:
    """The modelutils nodes are there without a copy in custom_nodes. After them, start-up is over."""
    edit.expect(nodes, "load_custom_node")
    session, models = edit.session, nodes.folder_paths.models_dir

    @edit.wrap(nodes)
    async def init_builtin_extra_nodes(original: Any) -> list[str]:
        failed: list[str] = await original()
        if not await nodes.load_custom_node(str(model_tools()), module_parent="comfy_extras"):
            failed.append("modelutils")
        return failed

    @edit.wrap(nodes)
    async def init_extra_nodes(original: Any) -> Any:
        failed = await original()
        gc.freeze()  # ComfyUI collects garbage between prompts, and would walk all that lives as long as the process.
        log.info("models go into %s", models)
        if session.data not in (None, session.comfyui) and model_paths.holds_models([session.comfyui / "models"]):
            log.info(
                "the models in %s are used too, but not its custom nodes, workflows or pictures. "
                "To use all of that folder, name it in COMFYUI_VULKAN_DATA.",
                session.comfyui,
            )
        return failed


def model_tools() -> Path:
    """The folder of the modelutils node pack."""
    package = find_spec("modelutils")  # without importing it: ComfyUI's loader survives a failed import
    assert package and package.origin
    return Path(package.origin).with_name("nodes")


def patch_extra_nodes(nodes: ModuleType, edit: Editor) -> None:
    @edit.wrap(nodes)
    async def load_custom_node(original: Any, module_path: str, *args: Any, **kwargs: Any) -> Any:
        loaded = await original(module_path, *args, **kwargs)
        if loaded and (module := sys.modules.get(module_path.removesuffix(".py"))):
            patch_loaded(module)
        return loaded
