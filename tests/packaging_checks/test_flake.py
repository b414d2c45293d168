"""What can be known of the flake without nixpkgs."""

import base64
import hashlib
import importlib.metadata
import json
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from scripts.provision import COMFYUI, GROUPS, PINS, ROOT, download

NIX_FILES = [ROOT / "flake.nix", *sorted(ROOT.glob("nix/*.nix"))]
REQUIREMENTS = tomllib.loads((ROOT / "nix/requirements.toml").read_text())
WHEELS = REQUIREMENTS["wheels"]


def sri(digest):
    return "sha256-" + base64.b64encode(digest).decode()


def comfyui_requirements():
    lines = (COMFYUI / "requirements.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if line and not line.startswith("#")]


def assert_pins_satisfy(requirements):
    versions = {name: wheel["version"] for name, wheel in WHEELS.items()} | PINS["nix"]
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        if name in versions:
            assert versions[name] in requirement.specifier, requirement
        else:
            assert "==" not in str(requirement.specifier), f"{requirement} needs a wheel in nix/requirements.toml"


@pytest.mark.parametrize("file", NIX_FILES, ids=lambda file: file.name)
def test_file_parses_and_passes_the_linters(run_tool, file):
    assert run_tool("nix-instantiate", "--parse", file)
    run_tool("statix", "check", file)
    run_tool("deadnix", "--fail", file)


def test_lock_agrees_with_the_flake(evaluate):
    nodes = json.loads((ROOT / "flake.lock").read_text())["nodes"]
    original, locked = nodes["nixpkgs"]["original"], nodes["nixpkgs"]["locked"]
    url = "{type}:{owner}/{repo}/{rev}".format(**original)
    assert evaluate("(import ./flake.nix).inputs") == {"nixpkgs": {"url": url}}
    assert nodes["root"]["inputs"] == {"nixpkgs": "nixpkgs"}
    assert locked.keys() - original.keys() == {"lastModified", "narHash"}
    assert original.items() <= locked.items()


def test_nix_provides_what_comfyui_and_our_packages_require():
    assert REQUIREMENTS["comfyui"] == sorted(canonicalize_name(each.name) for each in comfyui_requirements())
    assert_pins_satisfy(comfyui_requirements())
    for manifest in ROOT.glob("packages/*/pyproject.toml"):
        assert_pins_satisfy(map(Requirement, tomllib.loads(manifest.read_text())["project"]["dependencies"]))
    assert all(canonicalize_name(Requirement(line).name) == line for line in GROUPS["dev"]), "Nix takes bare names"


def test_this_environment_has_the_pinned_versions():
    for name in ("torch", "torchvision"):
        assert importlib.metadata.version(name).partition("+")[0] == PINS["tests"][name]
    assert f'"{PINS["comfyui"]["version"]}"' in (COMFYUI / "comfyui_version.py").read_text()


@pytest.mark.network
def test_comfyui_hash(run_tool, tmp_path):
    download("comfyui", tmp_path / "ComfyUI")
    digest = run_tool("nix-hash", "--type", "sha256", tmp_path / "ComfyUI")
    assert sri(bytes.fromhex(digest)) == PINS["comfyui"]["narHash"]


@pytest.mark.network
@pytest.mark.slow
def test_wheel_hashes_and_dependencies(tmp_path):
    pinned = [f"{name}=={wheel['version']}" for name, wheel in WHEELS.items()]
    pure = ["--only-binary", ":all:", "--platform", "any"]
    subprocess.run([sys.executable, "-m", "pip", "download", "--no-deps", *pure, "-d", tmp_path, *pinned], check=True)
    files = {parse_wheel_filename(file.name)[0]: file for file in tmp_path.iterdir()}
    for name, wheel in WHEELS.items():
        file = files[name]
        assert file.name == f"{name.replace('-', '_')}-{wheel['version']}-{wheel.get('python', 'py3')}-none-any.whl"
        assert sri(hashlib.sha256(file.read_bytes()).digest()) == wheel["hash"], name
        (metadata,) = (entry for entry in zipfile.Path(file).iterdir() if entry.name.endswith(".dist-info"))
        declared = map(Requirement, importlib.metadata.PathDistribution(metadata).requires or [])
        needed = [each for each in declared if not each.marker or each.marker.evaluate({"extra": ""})]
        assert sorted(canonicalize_name(each.name) for each in needed) == wheel.get("requires", []), name
        assert_pins_satisfy(needed)
        file.unlink()
