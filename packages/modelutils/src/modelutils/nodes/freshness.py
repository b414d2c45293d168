"""Keeps ComfyUI's caches true to the files on disk.

ComfyUI skips a node, and all that follows it, if it has results for the same inputs and fingerprint. A file's name
says nothing of its contents, so a node's fingerprint is a number that is replaced as soon as any file that it read or
wrote is no longer as it left it. A number is never used again: an old one would bring back results that are cached
for contents that are gone.
"""

import gc
import itertools
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from pathlib import Path

from modelutils.errors import ModelUtilsError
from modelutils.storage.source import Source, version
from modelutils.tools.tool import RECIPE

_numbers = itertools.count()


@dataclass
class _Run:
    number: int = field(default_factory=lambda: next(_numbers))
    files: dict[Path, tuple[int, int] | None] = field(default_factory=dict)
    recipes: set[str] = field(default_factory=set)  # a fingerprint cannot see the values that come by links


_runs: dict[tuple[Hashable, str], _Run] = {}
_current: dict[Hashable, _Run] = {}


def _version(path: Path) -> tuple[int, int] | None:
    return version(path) if path.exists() else None


def fingerprint(node: Hashable, widgets: str) -> int:
    run = _runs.get((node, widgets))
    if run is None or len(run.recipes) > 1 or any(_version(path) != seen for path, seen in run.files.items()):
        run = _runs[node, widgets] = _Run()
    _current[node] = run
    return run.number


def record(node: Hashable, recipe: str, files: Collection[Path]) -> None:
    """After the node has run under its latest fingerprint."""
    run = _current.setdefault(node, _Run())
    run.files |= {path: _version(path) for path in files}
    run.recipes.add(recipe)


def was_made_by(recipe: str, path: Path) -> bool:
    try:
        source = Source(path)
    except ModelUtilsError:
        return False
    source.close()
    return source.metadata.get(RECIPE) == recipe


def forget_lora(path: Path, node_classes: Collection[type]) -> None:
    """LoRA loaders, ComfyUI's and their many copies, keep the last file's tensors by its name, even if they run again.

    ComfyUI offers no way to its live nodes but the collector's list.
    """
    for node in gc.get_objects():
        if type(node) in node_classes:
            match getattr(node, "loaded_lora", None):
                case (str(name), *_) if Path(name).resolve() == path.resolve():
                    node.loaded_lora = None
