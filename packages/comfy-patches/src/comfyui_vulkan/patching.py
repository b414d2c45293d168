"""Changes ComfyUI's modules in memory, each right after Python has imported it.

A patch that does not fit stands aside, and ComfyUI's own code runs. Without a required one it runs on the CPU.
"""

import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from comfyui_vulkan.editor import Editor, Misfit, explain
from comfyui_vulkan.fingerprints import import_name
from comfyui_vulkan.log import PREFIX, log
from comfyui_vulkan.session import Session

__all__ = ["Editor", "Misfit", "Patch", "install", "patch_loaded"]


@dataclass(frozen=True)
class Patch:
    """One change to ComfyUI.

    `name` is "file:function" within `comfyui_vulkan.patches`. The function is called with the freshly imported
    `module` and an `Editor`. Any exception from it means that it does not fit.
    """

    name: str
    module: str
    required: bool = False  # to use the GPU at all
    on_cpu: bool = False  # also applied when no GPU is in use


class Patcher(MetaPathFinder):
    def __init__(self, patches: Sequence[Patch], session: Session) -> None:
        self._patches = patches
        self._session = session
        self._undo_required: list[Callable[[], None]] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_patched = any(patch.module == name for patch in self._patches)
        spec = PathFinder.find_spec(name, path) if is_patched else None
        if spec is None or spec.origin is None:
            return None
        apply_all = self.apply_all

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                apply_all(module)

        spec.loader = Loader(name, spec.origin)
        return spec

    def apply_all(self, module: ModuleType) -> None:
        for patch in self._patches:
            if patch.module == import_name(module.__name__):
                self.apply(patch, module)

    def apply(self, patch: Patch, module: ModuleType) -> None:
        if not (patch.on_cpu or self._session.selection.gpus):
            return
        editor = Editor(self._session, patch.name)
        try:
            pkgutil.resolve_name(f"comfyui_vulkan.patches.{patch.name}")(module, editor)
        except Exception as error:
            self.reject(patch, explain(error))
        else:
            undo = editor.commit()
            if patch.required and not patch.on_cpu:
                self._undo_required.append(undo)

    def reject(self, patch: Patch, reason: str) -> None:
        session = self._session
        if not patch.required or session.mode == "off":
            session.aside[patch.name] = reason
            return
        problem = (
            f"the required patch {patch.name} does not fit this ComfyUI: {reason}. "
            "Update comfyui-vulkan, or use the ComfyUI that comes with it."
        )
        if session.mode == "force":
            # Not an Exception, which ComfyUI catches around many of its imports.
            raise SystemExit(f"{PREFIX} The GPU cannot be used, as {problem}")
        if self._undo_required:
            log.warning("running on the CPU after all: %s", problem)
        while self._undo_required:  # the other patches leave the CPU alone
            self._undo_required.pop()()
        session.leave_gpu(problem)


def patch_loaded(module: ModuleType) -> None:
    """For a module that was run from its file, past Python's importers."""
    for finder in sys.meta_path:
        if isinstance(finder, Patcher):
            finder.apply_all(module)


def install(patches: Sequence[Patch], session: Session) -> None:
    """Arranges for each patch to be applied when its module is imported."""
    patcher = Patcher(patches, session)
    for patch in patches:
        if patch.module in sys.modules:
            raise RuntimeError(f"{patch.module} is already imported, too early to be patched")
        path = session.comfyui.joinpath(*patch.module.split("."))
        if not (path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()):
            patcher.reject(patch, f"it has no module {patch.module}")
    sys.meta_path.insert(0, patcher)
