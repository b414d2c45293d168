"""Says which patches fit a ComfyUI, and which functions that they restate have fingerprints that we do not know."""

import argparse
import importlib
import sys
from pathlib import Path

from comfyui_vulkan import fingerprints
from comfyui_vulkan.launcher import prepare
from comfyui_vulkan.patches import PATCHES
from comfyui_vulkan.session import Session


def examine(comfyui: Path) -> tuple[Session, list[tuple[str, ...]]]:
    """Patches that ComfyUI in this process. Returns the rows that fingerprints.txt lacks for it, too."""
    prepare(session := Session("force", comfyui))
    for name in ("comfy.cli_args", "comfy.utils", "execution", *(patch.module for patch in PATCHES)):
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
    _layers = sys.modules["comfy.ops"].mixed_precision_ops()  # classes that are defined, and patched, for each model
    version = importlib.import_module("comfyui_version").__version__
    surveys = [(guard.patch, guard.survey) for guard in list(session.guards) if not guard.holds() and guard.survey]
    return session, sorted({(patch, *found, version) for patch, survey in surveys for found in survey.unknown})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="the folder that holds main.py")
    parser.add_argument(
        "--accept",
        nargs="+",
        default=[],
        metavar="PATCH",
        help="add the new fingerprints of these patches, once you have read that each still computes the same",
    )
    options = parser.parse_args()
    session, new = examine(options.comfyui.resolve())
    for patch in PATCHES:
        print(
            f"{patch.name:40}", f"stands aside: {session.aside[patch.name]}" if patch.name in session.aside else "fits"
        )
        for _, function, _, _ in (row for row in new if row[0] == patch.name):
            print(f"{'':40}   {'accepted' if patch.name in options.accept else 'to read'}: {function}")
    if accepted := [" ".join(row) for row in new if row[0] in options.accept]:
        lines = fingerprints.LIST.read_text().splitlines()
        heading = [line for line in lines if line.startswith("#")]
        fingerprints.LIST.write_text("\n".join([*heading, *sorted(lines[len(heading) :] + accepted), ""]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
