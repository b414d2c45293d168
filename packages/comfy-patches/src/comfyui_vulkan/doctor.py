"""What was found, how it fared, and what to do about it."""

import argparse
import dataclasses
import getpass
import json
import platform
import re
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import vk_runtime
from comfyui_vulkan import selection
from comfyui_vulkan.selection import Selection


def report(found: Selection) -> dict[str, Any]:
    """The facts for a bug report, with nothing that identifies the user."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("comfyui-vulkan", "comfyui-vulkan-runtime", "comfy-kitchen"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    adapters = []
    with suppress(vk_runtime.VulkanError):
        adapters = [dataclasses.asdict(adapter) for adapter in vk_runtime.adapters()]
    devices = [
        {
            "device": f"vk:{gpu.index}",
            "adapter": dataclasses.asdict(gpu.adapter),
            "tier": gpu.adapter.tier,
            "precisions": gpu.precisions,
            "engines": gpu.engines,
            "engine_ratings": {name: dataclasses.asdict(rating) for name, rating in gpu.ratings.items()},
            "vram_source": gpu.vram_source,
            "self_tests": {
                name: {"summary": str(verdict), **dataclasses.asdict(verdict)} for name, verdict in gpu.verdicts.items()
            },
        }
        for gpu in found.gpus
    ]
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    return _anonymous(
        {"system": system, "versions": versions, "problem": found.why_cpu, "devices": devices, "adapters": adapters}
    )


def _anonymous(value: Any) -> Any:
    """Error messages quote paths, and paths hold the user's name."""
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        value = sorted(value)
    if isinstance(value, list):
        return [_anonymous(item) for item in value]
    if isinstance(value, str):
        with suppress(OSError, KeyError, RuntimeError):  # a container's user may have neither home nor name
            if Path.home().name:
                value = value.replace(str(Path.home()), "~")
            value = re.sub(rf"(?<=[/\\]){re.escape(getpass.getuser())}\b", "USER", value)
    return value


def diagnose(fresh: bool) -> Selection:
    """Unlike start-up, this also tests a device that `auto` would turn down."""
    try:
        adapters = selection.open_adapters()
        gpus = selection.examine(adapters, fresh=fresh, timed=True)
    except vk_runtime.VulkanError as error:
        return Selection(why_cpu=selection.explain(error))
    return Selection(gpus, selection.distrust(adapters) or selection.too_slow(gpus))


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m comfyui_vulkan",
        description="Tests the Vulkan device. Prints a summary on stderr, and JSON for a bug report on stdout. "
        "The exit status is 1 if no device could be opened.",
    )
    parser.add_argument("force", nargs="?", choices=["force"], help="run the self-tests again rather than recall them")
    found = diagnose(fresh=bool(parser.parse_args().force))
    lines = [line for gpu in found.gpus for line in gpu.summary()] or ["device: none"]
    lines.append(f"problem: {found.why_cpu}" if found.why_cpu else "ComfyUI will run on the GPU.")
    print(*lines, sep="\n", file=sys.stderr)
    print(json.dumps(report(found), indent=2))
    return 0 if found.gpus else 1
