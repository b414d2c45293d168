"""Each package is complete by itself: pip and Nix get only what its manifest and its wheel hold."""

import ast
import importlib.metadata
import sys
import tomllib
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.provision import COMFYUI, ROOT

PROJECTS = {path.parent: tomllib.loads(path.read_text())["project"] for path in ROOT.glob("packages/*/pyproject.toml")}
UNIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
each_package = pytest.mark.parametrize("package", sorted(PROJECTS), ids=lambda path: path.name)


def source_files(package):
    return [path for path in (package / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]


@each_package
def test_the_wheel_holds_every_source_file_and_the_licence(package, tmp_path):
    (wheel,) = WheelBuilder(str(package)).build(directory=str(tmp_path), versions=["standard"])
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {path.relative_to(package / "src").as_posix() for path in source_files(package)} <= names
    assert any(name.endswith("/LICENSE") for name in names)


def needed_nodes(tree):
    """All but those in a `try` that is ready for an ImportError."""
    yield tree
    optional = isinstance(tree, ast.Try) and "ImportError" in (getattr(each.type, "id", "") for each in tree.handlers)
    for child in ast.iter_child_nodes(tree):
        if not (optional and child in tree.body):
            yield from needed_nodes(child)


def imports(package):
    for path in (package / "src").rglob("*.py"):
        for node in needed_nodes(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def providers():
    """The distributions behind each module."""
    ours = {folder.name: [project["name"]] for path, project in PROJECTS.items() for folder in path.glob("src/*")}
    return importlib.metadata.packages_distributions() | ours


@each_package
def test_every_import_is_declared_and_portable(package, providers):
    project, present = PROJECTS[package], sys.stdlib_module_names - UNIX_ONLY
    declared = [project["name"], *project["dependencies"], *project.get("optional-dependencies", {}).get("vulkan", [])]
    if project["license"].startswith("GPL"):  # these two run inside ComfyUI
        present |= {path.stem for path in COMFYUI.iterdir()}
        declared += [line for line in (COMFYUI / "requirements.txt").read_text().splitlines() if line[:1].isalpha()]
    names = {canonicalize_name(Requirement(line).name) for line in declared}
    missing = {
        module
        for module in set(imports(package)) - present
        if not names & set(map(canonicalize_name, providers.get(module, [])))
    }
    assert not missing
