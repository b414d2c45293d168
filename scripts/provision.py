"""Fills .deps, with the standard library alone. Nothing of the user's lives there, so it may be deleted.

A step records its inputs once it has finished, and runs again when they change or the record is missing.
"""

import fcntl
import json
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEPS = ROOT / ".deps"
VENV = DEPS / "venv"
PYTHON = VENV / "bin/python"
NATIVE = DEPS / "native"
LINKS = DEPS / "links"
COMFYUI = DEPS / "ComfyUI"
PINS = tomllib.loads((ROOT / "pins.toml").read_text())

DOWNLOADERS = ["py-rattler>=0.30,<0.31", "pypi-simple>=1.8,<2"]
NATIVE_PACKAGES = ["shaderc>=2026.1", "libvulkan-loader", "vulkan-validation-layers", "mesa-lavapipe 26.2.*"]
# Libraries that are loaded by bare name, each with those that must come from the same build.
LINKED_LIBRARIES = {
    "libvulkan.so.1": [],
    "libstdc++.so.6": ["libgcc_s.so.1"],
    "libVkLayer_khronos_validation.so": [],
}


class SetupError(Exception):
    """A step failed. The program that it ran has printed why."""


def step(title: str, product: Path, inputs: Callable[[], object], action: Callable[[], None]) -> None:
    """Runs `action` unless `product` exists and was made from the same inputs."""
    record = DEPS / "done" / title.replace(" ", "-")
    if product.exists() and record.exists() and record.read_text() == json.dumps(inputs()):
        return
    print(f"scripts/env: setting up {title}", file=sys.stderr, flush=True)
    record.unlink(missing_ok=True)
    try:
        action()
    except subprocess.CalledProcessError as error:
        raise SetupError(f"setting up {title} failed, for the reason above.") from error
    record.parent.mkdir(exist_ok=True)
    record.write_text(json.dumps(inputs()))


def run(*command: str | Path) -> None:
    """Leaves standard input and output to the command that the user asked for."""
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True)


def create_venv() -> None:
    run(Path(sys.executable).resolve(), "-m", "venv", "--clear", VENV)


def pip_install(*arguments: str | Path) -> None:
    # pip writes INSTALLER after a package's files, yet takes a package that was cut off before that for installed.
    for metadata in VENV.glob("lib/*/site-packages/*.dist-info"):
        if not (metadata / "INSTALLER").exists():
            shutil.rmtree(metadata)
    run(PYTHON, "-m", "pip", "install", "--no-compile", "--disable-pip-version-check", *arguments)


def pip_step(title: str, inputs: object, *arguments: str | Path) -> None:
    """A step that also runs again in a new virtual environment."""
    created = (VENV / "pyvenv.cfg").stat().st_mtime_ns
    step(title, VENV, lambda: [created, inputs], partial(pip_install, *arguments))


def download(*arguments: str | Path) -> None:
    run(PYTHON, ROOT / "scripts/download.py", *arguments)


def conda_step(title: str, prefix: Path, packages: list[str]) -> None:
    def install() -> None:
        shutil.rmtree(prefix, ignore_errors=True)
        download("conda", prefix, *packages)

    step(title, prefix, lambda: [str(prefix), packages], install)


def link_libraries() -> None:
    shutil.rmtree(LINKS, ignore_errors=True)
    for soname, companions in LINKED_LIBRARIES.items():
        (LINKS / soname).mkdir(parents=True)
        for name in (soname, *companions):
            (LINKS / soname / name).symlink_to(NATIVE / "lib" / name)


def requirements(projects: list[dict]) -> list[str]:
    """What the packages, their tests and the project's tools need from others."""
    wanted = [f"{name}=={PINS[name]}" for name in ("torch", "torchvision")]
    wanted += tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["dev"]
    for project in projects:
        wanted += project["dependencies"] + project.get("optional-dependencies", {}).get("test", [])
    ours = tuple(project["name"] for project in projects)
    return sorted({requirement for requirement in wanted if not requirement.startswith(ours)})


def run_steps() -> None:
    step("Python", PYTHON, lambda: [str(VENV), str(PYTHON.resolve())], create_venv)
    pip_step("the downloaders", DOWNLOADERS, "--quiet", *DOWNLOADERS)
    step("ComfyUI", COMFYUI, lambda: PINS["comfyui"]["sdist"], partial(download, "comfyui", COMFYUI))
    conda_step("shaderc and lavapipe", NATIVE, NATIVE_PACKAGES)
    step("library links", LINKS, lambda: [str(NATIVE), LINKED_LIBRARIES], link_libraries)

    manifests = {
        path.parent: tomllib.loads(path.read_text()) for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
    }
    wanted = requirements([manifest["project"] for manifest in manifests.values()])
    listed = COMFYUI / "requirements.txt"
    pip_step("PyTorch and the other requirements", [wanted, listed.read_text()], "-r", listed, *wanted)
    for folder, manifest in manifests.items():
        pip_step(folder.name, manifest, "--quiet", "--no-deps", "--no-build-isolation", "--editable", folder)


def provision(steps: Callable[[], None] = run_steps) -> None:
    """Runs the steps, one process at a time."""
    DEPS.mkdir(exist_ok=True)
    with (DEPS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        steps()
