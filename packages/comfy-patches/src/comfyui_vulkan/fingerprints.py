"""Whether code that we restate is still the code that we read: unchanged by ComfyUI, and not replaced by a node.

A function's fingerprint is a hash of its syntax tree and of the module-level constants that it reads. Comments,
docstrings, annotations and layout do not count. fingerprints.txt lists, for each patch, those that it was written for.
"""

import ast
import functools
import hashlib
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

LIST = Path(__file__).with_suffix(".txt")

Place = tuple[Any, str]
"""An object, and the name of one of its attributes."""

_OURS = {"comfyui_vulkan", "qlinear_op", "vk_runtime"}
_LIBRARIES = {"comfy_aimdo", "comfy_kitchen", "einops", "numpy", "torch", *sys.stdlib_module_names}
# Callees that cannot change a result here: they ask about the device, or serve CUDA's streams and dynamic VRAM.
_NO_ARITHMETIC = {
    *("device_supports_non_blocking", "is_device_cpu", "is_nvidia", "run_every_op", "lora_compute_dtype"),
    *("get_cast_buffer", "get_offload_stream", "sync_stream", "uncast_bias_weight"),
    *("cast_modules_with_vbar", "resolve_cast_module_with_vbar", "materialize_meta_param", "cleanup_cast_module"),
    *("interpret_gathered_like", "tensors_to_geometries", "vram_aligned_size", "logging"),
}
_NOT_CODE = {"annotation", "returns", "type_comment", "kind", "ctx"}


class Fingerprint(NamedTuple):
    function: str
    digest: str


@functools.cache
def known(patch: str) -> frozenset[Fingerprint]:
    rows = (line.split() for line in LIST.read_text(encoding="utf-8").splitlines())
    return frozenset(Fingerprint(row[1], row[2]) for row in rows if row[:1] == [patch])


class Guard:
    """Watches `roots`, which are functions or places of functions, and all that those call by name.

    `kind` is the class in which `self.method` is looked up. `tell` hears each objection when it is found.
    """

    def __init__(self, patch: str, roots: Sequence[Any], kind: type | None, tell: Callable[[str], None]) -> None:
        self.patch, self._roots, self._kind, self._tell = patch, roots, kind, tell
        self.survey: Survey | None = None

    def holds(self) -> bool:
        """Costs about a microsecond for as long as nothing is replaced."""
        survey = self.survey
        if survey is None or list(map(getattr, survey.owners, survey.names, itertools.repeat(None))) != survey.values:
            survey = self.survey = Survey(known(self.patch), self._roots, self._kind)
            if survey.objections:
                self._tell(survey.objections[0])
        return not survey.objections


class Survey:
    """One walk through the functions as they are now."""

    def __init__(self, trusted: frozenset[Fingerprint], roots: Sequence[Any], kind: type | None) -> None:
        self.owners: list[Any] = []
        self.names: list[str] = []
        self.values: list[Any] = []
        self.objections: list[str] = []
        self.unknown: list[Fingerprint] = []
        self.methods: set[str] = set()  # called on `self`, where an instance may have its own
        self._trusted = trusted
        self._seen: set[Any] = set()
        for root in roots:
            if not isinstance(root, tuple):
                self._visit(root, None, kind)
            elif (value := self._watch(*root)) is None:
                self.objections.append(f"{root[1]} is gone")
            else:
                self._visit(value, root[1], root[0] if isinstance(root[0], type) else None)

    def _watch(self, owner: Any, name: str) -> Any:
        """Switches come and go without a new survey, and tensors cannot be compared."""
        value = getattr(owner, name, None)
        if (id(owner), name) not in self._seen and not isinstance(value, bool) and not hasattr(type(value), "shape"):
            self._seen.add((id(owner), name))
            self.owners.append(owner)
            self.names.append(name)
            self.values.append(value)
        return value

    def _visit(self, callee: Any, name: str | None, kind: type | None) -> None:
        callee = getattr(callee, "__func__", callee)
        while _package(callee) in _OURS and hasattr(callee, "__wrapped__"):
            callee = callee.__wrapped__
        package = _package(callee)
        if id(callee) in self._seen or package in _OURS:
            return
        if package in _LIBRARIES and getattr(callee, "__name__", None) == name:
            return
        self._seen.add(id(callee))
        if package not in ("comfy", "comfy_extras"):
            self.objections.append(f"{author(callee)} has replaced {name or callee.__name__}")
        elif isinstance(callee, FunctionType):
            self._read(callee, kind)
        else:
            callee = callee if isinstance(callee, type) else type(callee)
            for method, value in list(vars(callee).items()):
                if isinstance(value, FunctionType) and method != "__annotate_func__":
                    self._visit(self._watch(callee, method), method, callee)

    def _read(self, function: FunctionType, kind: type | None) -> None:
        code = self._watch(function, "__code__")
        name = f"{import_name(function.__globals__['__name__'])}.{code.co_qualname}".replace(".<locals>", "")
        try:
            text, references = _parse(code)
        except (OSError, SyntaxError):
            self.objections.append(f"the source of {name} cannot be read")
            return
        for path, called in references:
            value = None if _NO_ARITHMETIC.intersection(path) else self._look_up(function, kind, path)
            if isinstance(value, int | float | str) and not isinstance(value, bool):
                text += f" {path[-1]}={value!r}"
            elif callable(value) and (called or inspect.isroutine(value)):
                self._visit(value, path[-1], kind if path[0] == "self" else None)
        found = Fingerprint(name, hashlib.sha256(text.encode()).hexdigest()[:16])
        if found not in self._trusted:
            self.unknown.append(found)
            self.objections.append(f"{name} has changed")

    def _look_up(self, function: FunctionType, kind: type | None, path: tuple[str, ...]) -> Any:
        """What a dotted name stands for, if that is the same at every call."""
        code, (first, *rest) = function.__code__, path
        if first == "self":
            if kind is None or len(rest) != 1 or not inspect.isfunction(getattr(kind, rest[0], None)):
                return None
            self.methods.add(rest[0])
            return self._watch(kind, rest[0])
        if first in code.co_freevars:
            value = inspect.getclosurevars(function).nonlocals[first]
            if not (callable(value) or inspect.ismodule(value)):
                return None
        elif first in code.co_varnames or first in code.co_cellvars:
            return None
        else:
            value = self._watch(sys.modules.get(function.__globals__["__name__"]), first)
        for name in rest:
            if not isinstance(value, ModuleType | type):
                if _package(value) not in ("builtins", "comfy", "torch") and callable(getattr(value, name, None)):
                    self.objections.append(f"a node has replaced {'.'.join(path[:-1])}")  # by a stand-in for a module
                return None
            value = self._watch(value, name)
        return value


def import_name(module: str) -> str:
    """ComfyUI runs its extra nodes from their files, and names each module by its path."""
    folder, name = os.path.split(module)
    return f"comfy_extras.{name}" if os.path.basename(folder) == "comfy_extras" else module


def _package(callee: Any) -> str:
    """Where it was defined. A function's `__module__` may have been copied from another by functools.wraps."""
    if isinstance(callee, FunctionType):
        module = callee.__globals__.get("__name__", "a node")
    else:
        module = (callee if inspect.isbuiltin(callee) or isinstance(callee, type) else type(callee)).__module__
    return import_name(module or "builtins").partition(".")[0]  # a method that is written in C names none


def author(callee: Any) -> str:
    """The node pack, or else the package, that a function comes from."""
    parts = Path(callee.__code__.co_filename).parts if isinstance(callee, FunctionType) else ()
    if "custom_nodes" in parts[:-1]:
        return parts[parts.index("custom_nodes") + 1]
    return "a node" if (package := _package(callee)) in _LIBRARIES else Path(package).name


def _parse(code: CodeType) -> tuple[str, list[tuple[tuple[str, ...], bool]]]:
    """A function's syntax as text, and the dotted names in it, each with whether it is called."""
    source = inspect.getsource(code)
    tree: Any = ast.parse(f"if True:\n{source}").body[0] if source[0].isspace() else ast.parse(source)
    definition = tree.body[0]
    return _spell(definition), list(dict.fromkeys(_references(getattr(definition, "body", definition))))


def _spell(node: Any) -> str:
    """Like ast.dump, but the same in every version of Python."""
    if isinstance(node, list):
        return f"[{' '.join(_spell(item) for item in node if not _says_nothing(item))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _NOT_CODE)
    parts = (f"{name}={_spell(value)}" for name, value in fields if value is not None and value != [])
    return f"{type(node).__name__}({' '.join(parts)})"


def _says_nothing(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _references(node: Any, called: bool = False) -> Iterator[tuple[tuple[str, ...], bool]]:
    if isinstance(node, list):
        for item in node:
            yield from _references(item)
        return
    path: list[str] = []
    while isinstance(node, ast.Attribute):
        node, path = node.value, [node.attr, *path]
    if isinstance(node, ast.Name):
        yield (node.id, *path), called
    elif isinstance(node, ast.AST):
        for name, child in ast.iter_fields(node):
            if name not in _NOT_CODE:
                yield from _references(child, called=name == "func")
