"""Fetches a release of ComfyUI and its requirements, each into a folder of its own, so that the pinned one stays."""

import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from packaging.version import Version

from comfyui_vulkan.log import say

REPOSITORY = "https://github.com/Comfy-Org/ComfyUI.git"
TAG = re.compile(r"v\d+\.\d+\.\d+")
_TORCH = ("torch", "torchaudio", "torchvision")  # the runtime was tested with these, and PyPI's bring CUDA along
_PIP = (sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--quiet")


class ReleaseError(Exception):
    """Says what could not be had, and why."""


def is_release(name: str) -> bool:
    return name == "latest" or bool(TAG.fullmatch(name))


def fetch(name: str, store: Path) -> Path:
    """The release's tree. Only `latest`, or a release that is not there yet, needs the network."""
    repository = os.environ.get("COMFYUI_VULKAN_REPOSITORY") or REPOSITORY
    tag = _latest(repository, store) if name == "latest" else name

    def clone(folder: Path) -> None:
        say(f"Fetching ComfyUI {tag} into {store / tag}")
        command = ["git", "clone", "--quiet", "--depth", "1", "--branch", tag, "--", repository, str(folder)]
        _run(command, f"ComfyUI {tag} could not be fetched from {repository}")

    return _made(store / tag / "ComfyUI", clone)


def _latest(repository: str, store: Path) -> str:
    problem = f"The releases of {repository} could not be listed"
    try:
        listing = _run(["git", "ls-remote", "--tags", "--refs", "--", repository], problem, timeout=60)
    except ReleaseError as error:
        if (tag := _newest(tree.parent.name for tree in store.glob("*/ComfyUI"))) is None:
            raise
        say(f"{error}\nUsing {tag}, which was fetched before.")
        return tag
    if (tag := _newest(line.partition("refs/tags/")[2] for line in listing.splitlines())) is None:
        raise ReleaseError(f"{repository} has no release.")
    return tag


def _newest(names: Iterable[str]) -> str | None:
    return max(filter(TAG.fullmatch, names), key=Version, default=None)


def install_requirements(lines: Sequence[str], store: Path) -> Path:
    """A folder for the front of sys.path, with those that this Python lacks or has in other versions."""
    installed = {str(each.name).lower(): each.version for each in reversed(list(importlib.metadata.distributions()))}
    key = hashlib.sha256(repr([sys.implementation.cache_tag, lines, sorted(installed.items())]).encode())

    def install(folder: Path) -> None:
        problem = "This ComfyUI's requirements could not be installed"
        wanted, fixed, report = (folder.with_name(name) for name in ("wanted.txt", "fixed.txt", "report.json"))
        wanted.write_text("\n".join(lines), encoding="utf-8")
        fixed.write_text("\n".join(f"{name}=={installed[name]}" for name in _TORCH if name in installed))
        # With --target alone pip would disregard what is installed, and download all of it again.
        _run([*_PIP, "--dry-run", "--report", str(report), "-r", str(wanted), "-c", str(fixed)], problem)
        missing = [
            entry["download_info"]["url"] if entry["is_direct"] else "{name}=={version}".format(**entry["metadata"])
            for entry in json.loads(report.read_bytes())["install"]
        ]
        folder.mkdir()
        if missing:
            say(f"Installing {', '.join(missing)} into {store}")
            _run([*_PIP, "--no-deps", "--target", str(folder), *missing], problem)

    return _made(store / f"packages-{key.hexdigest()[:12]}", install)


def prepare(name: str, store: Path) -> Path:
    """Fetches what is missing, makes the release's requirements importable, and returns its tree."""
    tree = fetch(name, store)
    packages = install_requirements(requirements_of(tree), tree.parent)
    for outdated in set(tree.parent.glob("packages-*")) - {packages}:
        shutil.rmtree(outdated, ignore_errors=True)
    sys.path.insert(0, str(packages))
    return tree


def requirements_of(tree: Path) -> list[str]:
    return (tree / "requirements.txt").read_text(encoding="utf-8-sig").splitlines()


def _made(folder: Path, make: Callable[[Path], None]) -> Path:
    """It appears whole or not at all, however the making ends, and whoever else is at it."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as scratch:
            make(partial := Path(scratch, folder.name))
            if not folder.exists():
                partial.rename(folder)
    return folder


def _run(command: Sequence[str], problem: str, timeout: float | None = None) -> str:
    environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    try:
        result = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout
        )
    except FileNotFoundError:
        raise ReleaseError(f"{problem}, as {command[0]} is not installed.") from None
    except subprocess.TimeoutExpired:
        raise ReleaseError(f"{problem}, as there was no answer.") from None
    if result.returncode:
        raise ReleaseError(f"{problem}:\n{result.stderr.strip()}")
    return result.stdout
