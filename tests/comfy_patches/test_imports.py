"""The packages that build on the runtime use only what it declares, and say which version of it they need."""

import ast
import itertools
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import vk_runtime
from vk_runtime import calibration, extension, fused, tuning

PACKAGES = Path(__file__).parents[2] / "packages"
DECLARED = {module.__name__: set(module.__all__) for module in (vk_runtime, extension, fused)}
DECLARED |= {module.__name__: {name for name in vars(module) if name[0] != "_"} for module in (calibration, tuning)}
DECLARED["vk_runtime"] |= {"extension", "fused"}


def names_of_the_runtime(path):
    """As (module, name), whether imported or reached by attribute."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.ImportFrom(module=str(module)):
                yield from ((module, alias.name) for alias in node.names)
            case ast.Import():
                yield from (alias.name.rpartition(".")[::2] for alias in node.names)
            case ast.Attribute(value=ast.Name(id=module)):
                yield module, node.attr


def project(package):
    return tomllib.loads((PACKAGES / package / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("package", ["comfy-patches", "qlinear-op", "modelutils"])
def test_nothing_behind_the_interface_is_used(package):
    used = {(*name, path.name) for path in (PACKAGES / package).rglob("*.py") for name in names_of_the_runtime(path)}
    ours = {use for use in used if use[0].partition(".")[0] == "vk_runtime"}
    assert ours or package == "modelutils"
    assert not {(module, name, file) for module, name, file in ours if name not in DECLARED.get(module, ())}


@pytest.mark.parametrize("package", ["comfy-patches", "qlinear-op"])
def test_version_of_the_runtime_is_stated(package):
    runtime, stated = project("vk-runtime"), project(package)
    lines = itertools.chain(stated["dependencies"], *stated.get("optional-dependencies", {}).values())
    [needed] = [need for need in map(Requirement, lines) if need.name == runtime["name"]]
    assert runtime["version"] in needed.specifier
    assert "99" not in needed.specifier
