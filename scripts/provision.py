"""Fills .deps, with the standard library alone. Nothing of the user's lives there, so it may be deleted.

There are two environments, each with the Python of .python-version. The small one runs ComfyUI, on Linux and Windows,
with a CPU build of PyTorch. The tests' one has the newest PyTorch, which PyPI offers for Linux only as a CUDA build,
and a software driver.

A step records its inputs once it has finished, and runs again when they change or the record is missing.
"""

import json
import os
import shutil
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

WINDOWS = sys.platform == "win32"
ROOT = Path(__file__).resolve().parents[1]
DEPS = ROOT / ".deps"
COMFYUI = DEPS / "ComfyUI"
SHADERC = DEPS / "shaderc"
NATIVE = DEPS / "native"
LINKS = DEPS / "links"
DOWNLOADS = DEPS / "downloads"  # removed once a set-up has finished


def read_toml(path: Path) -> dict:
    return tomllib.loads(path.read_text(encoding="utf-8"))


PYTHON = (ROOT / ".python-version").read_text(encoding="utf-8").strip()
PINS = read_toml(ROOT / "pins.toml")
MANIFESTS = {path.parent: read_toml(path) for path in sorted(ROOT.glob("packages/*/pyproject.toml"))}
GROUPS = read_toml(ROOT / "pyproject.toml")["dependency-groups"]

PAUSES_BEFORE_RETRIES = (2, 10)  # seconds
DOWNLOADERS = ["py-rattler>=0.30,<0.31", "pypi-simple>=1.8,<2"]
PYTHON_PACKAGE = f"python {PYTHON}.* *_cp{PYTHON.replace('.', '')}"  # not the free-threaded build
SHADERC_PACKAGE = "shaderc>=2026.1"
NATIVE_PACKAGES = [SHADERC_PACKAGE, "libvulkan-loader", "vulkan-validation-layers", "mesa-lavapipe 26.2.*"]
# Libraries that are loaded by bare name, each with those that must come from the same build.
LINKED_LIBRARIES = {
    "libvulkan.so.1": [],
    "libstdc++.so.6": ["libgcc_s.so.1"],
    "libVkLayer_khronos_validation.so": [],
}
# Compiled for CUDA or ROCm. Both packages work without them, and on Linux torchaudio cannot be imported with them.
CUDA_EXTENSIONS = ["comfy_kitchen/backends/*/_C.*", "torchaudio/lib/*.so"]


class SetupError(Exception):
    """A step failed. The program that it ran has printed why."""


def say(message: str) -> None:
    print(f"scripts/env: {message}", file=sys.stderr, flush=True)


def step(
    title: str, product: Path, inputs: Callable[[], object], action: Callable[[], None], records: Path | None = None
) -> None:
    """Runs `action` unless `product` exists and was made from the same inputs. Downloads fail, so it gets retries."""
    record = (records or DEPS) / "done" / title.replace(" ", "-")
    if product.exists() and record.exists() and record.read_text() == json.dumps(inputs()):
        return
    say(f"setting up {title}")
    record.unlink(missing_ok=True)
    for pause in (*PAUSES_BEFORE_RETRIES, None):
        try:
            action()
            break
        except subprocess.CalledProcessError as error:
            if pause is None:
                raise SetupError(f"setting up {title} failed, for the reason above.") from error
            say(f"that failed, so trying again in {pause} seconds")
            time.sleep(pause)
    record.parent.mkdir(exist_ok=True)
    record.write_text(json.dumps(inputs()))


def run(*command: str | Path) -> None:
    """Leaves standard input and output to the command that the user asked for."""
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True)


@dataclass(frozen=True)
class Environment:
    """A Python with its packages. The records of its steps lie inside it, so a new one runs them all again."""

    prefix: Path
    python: Path

    def installed(self, pattern: str) -> list[Path]:
        packages = "Lib/site-packages" if WINDOWS else "lib/python3.??/site-packages"
        return list(self.prefix.glob(f"{packages}/{pattern}"))

    def pip(self, *arguments: str | Path) -> None:
        # pip writes INSTALLER after a package's files, yet takes a package that was cut off before that for installed.
        for metadata in self.installed("*.dist-info"):
            if not (metadata / "INSTALLER").exists():
                shutil.rmtree(metadata)
        quiet = ["--disable-pip-version-check", "--no-warn-script-location", "--root-user-action=ignore"]
        run(self.python, "-s", "-m", "pip", "install", "--no-compile", *quiet, *arguments)

    def pip_step(self, title: str, inputs: object, *arguments: str | Path) -> None:
        step(title, self.prefix, lambda: inputs, partial(self.pip, *arguments), self.prefix)


SMALL = Environment(DEPS / "python", DEPS / "python" / ("python.exe" if WINDOWS else "bin/python"))
TESTS = Environment(DEPS / "tests", DEPS / "tests/bin/python")
TEMPORARY = Environment(DOWNLOADS / "venv", DOWNLOADS / "venv" / ("Scripts/python.exe" if WINDOWS else "bin/python"))


def download(*arguments: str | Path) -> None:
    """Runs download.py in the tests' environment, or else in one that lasts as long as this set-up."""
    environment = TESTS
    if not TESTS.installed("rattler"):
        environment = TEMPORARY
        create = partial(run, Path(sys.executable).resolve(), "-m", "venv", "--clear", TEMPORARY.prefix)
        step("a temporary Python", TEMPORARY.python, lambda: str(TEMPORARY.prefix), create)
        TEMPORARY.pip_step("the downloaders", DOWNLOADERS, "--quiet", *DOWNLOADERS)
    run(environment.python, ROOT / "scripts/download.py", *arguments)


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


def requirements(*, testing: bool) -> list[str]:
    """What our packages need from others: to be installed and run, and on request to be tested."""
    projects = [manifest["project"] for manifest in MANIFESTS.values()]
    wanted = GROUPS["editable"] + (GROUPS["dev"] + GROUPS["tools"] + DOWNLOADERS) * testing
    for project in projects:
        wanted += project["dependencies"] + project.get("optional-dependencies", {}).get("test", []) * testing
    ours = tuple(project["name"] for project in projects)
    return sorted({requirement for requirement in wanted if not requirement.startswith(ours)})


def install_packages(environment: Environment, pins: dict, wanted: list[str]) -> None:
    """ComfyUI, what it and our packages require, and then those packages, which stay where they are."""
    step("ComfyUI", COMFYUI, lambda: PINS["comfyui"]["sdist"], partial(download, "comfyui", COMFYUI))
    wanted = [f"{name}=={pins[name]}" for name in ("torch", "torchvision")] + wanted
    listed = COMFYUI / "requirements.txt"
    environment.pip_step("the requirements", [wanted, listed.read_text(encoding="utf-8")], "-r", listed, *wanted)
    editable = [f"--editable={folder}" for folder in MANIFESTS]
    options = ["--quiet", "--no-deps", "--no-build-isolation"]
    environment.pip_step("this project", list(MANIFESTS.values()), *options, *editable)


def set_up_small() -> None:
    """PyPI's PyTorch is a CPU build on Windows. For Linux, conda-forge has one, which needs no MKL either."""
    pins = PINS["nix" if WINDOWS else "linux"]
    packages = [PYTHON_PACKAGE, "pip"]
    if not WINDOWS:
        packages += [f"pytorch =={pins['torch']} cpu_generic*", f"torchvision =={pins['torchvision']} cpu*"]
        packages += ["libvulkan-loader"]
    # The usual caches would keep a second copy of everything, in the user's home folder.
    os.environ.update(PIP_CACHE_DIR=str(DOWNLOADS / "pip"), RATTLER_CACHE_DIR=str(DOWNLOADS / "conda"))
    if not os.environ.get("VKRT_SHADERC"):
        conda_step("shaderc", SHADERC, [SHADERC_PACKAGE])
    conda_step("Python to run ComfyUI", SMALL.prefix, packages)
    install_packages(SMALL, pins, requirements(testing=False))
    for pattern in CUDA_EXTENSIONS:
        for extension in SMALL.installed(pattern):
            extension.unlink()


def set_up_tests() -> None:
    conda_step("Python to run the tests", TESTS.prefix, [PYTHON_PACKAGE, "pip"])
    conda_step("shaderc and lavapipe", NATIVE, NATIVE_PACKAGES)
    step("library links", LINKS, lambda: [str(NATIVE), LINKED_LIBRARIES], link_libraries)
    install_packages(TESTS, PINS["tests"], requirements(testing=True))


def wait_for_lock(file: IO[str]) -> None:
    """The lock lasts until the file is closed."""
    if sys.platform == "win32":
        import msvcrt

        while True:
            with suppress(PermissionError):
                return msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            time.sleep(0.2)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX)


def provision(steps: Callable[[], None]) -> None:
    """Runs the steps, one process at a time."""
    DEPS.mkdir(exist_ok=True)
    with (DEPS / "lock").open("a") as lock:
        wait_for_lock(lock)
        steps()
        shutil.rmtree(DOWNLOADS, ignore_errors=True)
