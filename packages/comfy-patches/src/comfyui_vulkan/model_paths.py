"""Where models are looked for: the data folder, the ComfyUI folder, and what extra_model_paths.yaml names."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

MODEL_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")


class BadModelPaths(Exception):
    """An extra_model_paths.yaml cannot be understood."""


def holds_models(folders: Iterable[str | Path]) -> bool:
    names = (name for folder in folders for _, _, files in os.walk(folder, followlinks=True) for name in files)
    return any(name.lower().endswith(MODEL_SUFFIXES) for name in names)


def create_folders(folder_paths: ModuleType, data: Path) -> None:
    """A new data folder shows where each kind of model goes."""
    with suppress(OSError):  # models may be mounted read-only
        for name, (paths, _) in folder_paths.folder_names_and_paths.items():
            folder = data / "models" / name
            if str(folder) in paths and not folder.is_symlink():
                folder.mkdir(parents=True, exist_ok=True)


def add_comfyui_folder(folder_paths: ModuleType, comfyui: Path) -> None:
    """Searches it after the data folder, which ComfyUI takes for a replacement."""
    ours = Path(folder_paths.models_dir)
    kinds = {path: kind for kind, (paths, _) in folder_paths.folder_names_and_paths.items() for path in paths}
    for folder in sorted(path for path in (comfyui / "models").glob("*") if path.is_dir()):
        twin = str(ours / folder.name)
        kind = kinds.get(twin, folder.name)  # Custom nodes have kinds of their own, named as their folders are.
        folder_paths.add_model_folder_path(kind, twin)
        folder_paths.add_model_folder_path(kind, str(folder))
        if (saved := comfyui / "output" / folder.name).is_dir():  # by Save Checkpoint and its like
            folder_paths.add_model_folder_path(kind, str(saved))


def read_sections(file: str | Path) -> dict[str, dict[str, Any]]:
    """An extra_model_paths.yaml, in the one form that ComfyUI's own reader survives.

    What is empty is left out. A repeated section or kind adds its folders, where YAML would drop the earlier ones.
    """
    try:
        content = Path(file).read_bytes()
    except OSError as error:
        raise BadModelPaths(f"{file} cannot be read: {error.strerror}.") from None
    try:
        sections = _entries(yaml.compose(content, yaml.SafeLoader), "a section's name, such as `comfyui:`")
        return {f"{number} {name}": _section(body) for number, (name, body) in enumerate(sections)}
    except yaml.MarkedYAMLError as error:
        raise BadModelPaths(f"{file}, {_explain(error)}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise BadModelPaths(f"{file}, line {line}: this is not plain text in UTF-8. Save the file as that.") from None


def _explain(error: yaml.MarkedYAMLError) -> str:
    assert error.problem_mark
    line, problem = error.problem_mark.line + 1, str(error.problem)
    if r"character '\t'" in problem:
        return f"line {line}: there is a tab here. Use spaces in its place."
    if "double-quoted" in str(error.context) and "escape" in problem:
        return f"line {line}: a backslash has a meaning between double quotes. Use single quotes, or none."
    if error.context_mark and error.context_mark.line + 1 != line:
        problem += f" {error.context} that begins in line {error.context_mark.line + 1}"
    return f"line {line}: {problem}."


def _refuse(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _is_empty(node: yaml.Node | None) -> bool:
    return node is None or node.tag == "tag:yaml.org,2002:null"


def _entries(node: yaml.Node | None, expected: str) -> list[tuple[str, yaml.Node]]:
    if node is None or _is_empty(node):
        return []
    if not isinstance(node, yaml.MappingNode):
        raise _refuse(node, f"expected {expected}")
    SafeConstructor().flatten_mapping(node)  # resolves <<
    return [(str(key.value), value) for key, value in node.value]


def _section(body: yaml.Node) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in _entries(body, "lines such as `loras: FOLDER`, indented under a section's name"):
        if key == "is_default":
            section[key] = str(value.value).lower() in ("true", "yes", "on", "1")
        elif key == "base_path":
            folders = ["~"] if value.value == "~" else _folders(value)  # ~ is also YAML's word for nothing
            if len(folders) > 1:
                raise _refuse(value, "base_path takes one folder")
            section[key] = "".join(folders)
        elif folders := _folders(value):
            section[key] = "\n".join([*section.get(key, "").splitlines(), *folders])
    return section


def _folders(node: yaml.Node) -> list[str]:
    """As they were typed, so that a folder may be called 2024 or `no`."""
    if _is_empty(node):
        return []
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for item in items:
        if not isinstance(item, yaml.ScalarNode):
            raise _refuse(item, "expected a folder. Check how this line and the one before it are indented")
        if item.style == '"' and re.search(r"[\0-\t\v-\x1f\x85\xa0\u2028\u2029]|^[A-Za-z]:\n", item.value):
            raise _refuse(item, "a backslash has a meaning between double quotes. Use single quotes, or none")
    return [line.strip() for item in items for line in item.value.split("\n") if line.strip()]
