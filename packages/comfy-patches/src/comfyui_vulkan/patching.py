"""Changes ComfyUI's modules in memory, each right after Python has imported it."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from comfyui_vulkan.log import PREFIX, log
from comfyui_vulkan.session import Session

TESTED_VERSION = "0.30.0"


class Misfit(Exception):
    """ComfyUI is not what a patch was written for."""


@dataclass(frozen=True)
class Patch:
    """One change to ComfyUI.

    `name` is "file:function" within `comfyui_vulkan.patches`. The function is called with the freshly imported
    `module` and an `Editor`.
    """

    name: str
    module: str
    required: bool = True
    on_cpu: bool = False  # also applied when no GPU is in use


class Editor:
    """Collects a patch's changes, checking each against what it replaces. All are made, or none."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._changes: list[tuple[Any, str, Any]] = []

    def expect(self, owner: Any, *names: str) -> None:
        """Declares names that the patch relies on without replacing them."""
        for name in names:
            if not hasattr(owner, name):
                raise Misfit(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")

    def set(self, owner: Any, **values: Any) -> None:
        """Replaces attributes, which must exist."""
        self.expect(owner, *values)
        self._changes += [(owner, name, value) for name, value in values.items()]

    def wrap(self, owner: Any, name: str | None = None) -> Callable[[Callable[..., Any]], None]:
        """Decorates a replacement for the function of the same name.

        The replacement receives the original first. Its other parameters must be the original's, or, if it ends in
        `*args`, the original's first ones.
        """

        def register(replacement: Callable[..., Any]) -> None:
            target = name or replacement.__name__
            self.expect(owner, target)
            original = getattr(owner, target)
            _check_parameters(target, original, replacement)

            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            self.set(owner, **{target: patched})

        return register

    def commit(self) -> None:
        for owner, name, value in self._changes:
            setattr(owner, name, value)


def _check_parameters(name: str, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    ours = inspect.getfullargspec(replacement)
    expected = ours.args[1:]
    found = list(inspect.signature(original).parameters)
    if (found[: len(expected)] if ours.varargs else found) != expected:
        raise Misfit(f"{name} takes ({', '.join(found)}), not ({', '.join(expected)})")


def apply(patch: Patch, module: ModuleType, session: Session) -> None:
    if not (patch.on_cpu or session.selection.gpus):
        return
    editor = Editor(session)
    function = pkgutil.resolve_name(f"comfyui_vulkan.patches.{patch.name}")
    try:
        function(module, editor)
    except Misfit as misfit:
        _reject(patch, str(misfit))
    else:
        editor.commit()


def _reject(patch: Patch, reason: str) -> None:
    problem = f"patch {patch.name} does not fit this ComfyUI: {reason}. The tested version is {TESTED_VERSION}."
    if patch.required:
        # Not an Exception, which ComfyUI catches around many of its imports.
        raise SystemExit(f"{PREFIX} The required {problem} Use that version, or update comfyui-vulkan.")
    log.warning("Skipped: the optional %s", problem)


class _Finder(MetaPathFinder):
    def __init__(self, patches: Sequence[Patch], session: Session) -> None:
        self._patches = patches
        self._session = session

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        patches = [patch for patch in self._patches if patch.module == name]
        spec = PathFinder.find_spec(name, path) if patches else None
        if spec is None or spec.origin is None:
            return None
        session = self._session

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                for patch in patches:
                    apply(patch, module, session)

        spec.loader = Loader(name, spec.origin)
        return spec


def install(patches: Sequence[Patch], session: Session) -> None:
    """Arranges for each patch to be applied when its module is imported."""
    for patch in patches:
        if patch.module in sys.modules:
            raise RuntimeError(f"{patch.module} is already imported, too early to be patched")
        if not session.comfyui.joinpath(*patch.module.split(".")).with_suffix(".py").is_file():
            _reject(patch, f"it has no module {patch.module}")
    sys.meta_path.insert(0, _Finder(patches, session))
