"""Where a node reads models, and where it may write them."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

import folder_paths

from modelutils.errors import ModelUtilsError
from modelutils.storage.shards import PIPELINE_INDEX
from modelutils.tools.tool import CATEGORIES


def output_path(category: str, name: str, suffix: str) -> tuple[Path, str]:
    """The file for an output name, and the name by which loaders know it.

    The root is always `models/<category>`, which may itself be a link; never an extra search path or an old alias.
    """
    if category not in CATEGORIES:
        raise ValueError(f"{category} is not a model category")
    stem = re.sub(r"(\.safetensors|\.gguf)+$", "", name.strip().replace("\\", "/"), flags=re.IGNORECASE)
    if stem.rpartition("/")[2].strip() in ("", ".", "..") or re.search(r"[\0-\x1f]", stem):
        raise ModelUtilsError(f"'{name}' is not a file name; give the output a name")
    relative = PurePosixPath(stem + suffix)
    root = Path(folder_paths.models_dir, category).resolve()
    path = root / relative
    if PureWindowsPath(stem).anchor or ".." in relative.parts or not path.resolve().is_relative_to(root):
        raise ModelUtilsError(f"the output name '{name}' leads outside the {category} folder")
    found = folder_paths.get_full_path(category, str(relative))
    if found and Path(found).resolve() != path.resolve():
        raise ModelUtilsError(f"{relative} exists in another {category} folder, where loaders look too; rename it")
    return path, str(relative)


def input_names(categories: Sequence[str]) -> list[str]:
    """The first category's files go by their loader names; the others' are labelled."""
    return [
        f"[{category}] {name}" if index else name
        for index, category in enumerate(categories)
        for name in _models_in(category)
    ]


def _models_in(category: str) -> list[str]:
    """ComfyUI lists neither GGUF files nor Diffusers folders. Its cache lasts while it describes all its nodes."""
    ending = {"diffusion_models": ".gguf", "diffusers": PIPELINE_INDEX}.get(category)
    listed = folder_paths.get_filename_list(category) if category != "diffusers" else []
    if ending is None:
        return listed
    if (more := folder_paths.cache_helper.get(key := f"modelutils {category}")) is None:
        found = (folder_paths.recursive_search(root)[0] for root in folder_paths.get_folder_paths(category))
        more = [name for names in found for name in names if name.lower().endswith(ending)]
        folder_paths.cache_helper.set(key, more)
    return sorted({*listed, *more})


def input_path(categories: Sequence[str], name: str) -> Path:
    """The file for one of `input_names`, or for the name that another node has just written."""
    for category in categories:
        if found := folder_paths.get_full_path(category, name.removeprefix(f"[{category}] ")):
            return Path(found)
    raise ModelUtilsError(f"there is no {name} in {' or '.join(categories)}")
