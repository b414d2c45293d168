"""Says which patches fit a ComfyUI, and then compares our models on it with its own. Other flags go to pytest."""

import argparse
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement

from comfyui_vulkan import fingerprints, releases
from comfyui_vulkan.launcher import prepare
from comfyui_vulkan.patches import PATCHES
from comfyui_vulkan.session import Session

ROOT = Path(__file__).parents[1]
STORE = ROOT / ".deps" / "upstream"
TESTS = ("tests/models", "tests/lowbit", *(f"tests/e2e/test_{name}.py" for name in ("faults", "packs", "weights")))
PAGES = ("comfyui-embedded-docs", "comfyui-frontend-package", "comfyui-workflow-templates")  # large, and not tested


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


def report(comfyui: Path, accept: list[str]) -> None:
    session, new = examine(comfyui)
    for patch in PATCHES:
        reason = session.aside.get(patch.name)
        print(f"{patch.name:40}", f"stands aside: {reason}" if reason else "fits")
        for _, function, _, _ in (row for row in new if row[0] == patch.name):
            print(f"{'':40}   {'accepted' if patch.name in accept else 'to read'}: {function}")
    if accepted := [" ".join(row) for row in new if row[0] in accept]:
        lines = fingerprints.LIST.read_text().splitlines()
        heading = [line for line in lines if line.startswith("#")]
        fingerprints.LIST.write_text("\n".join([*heading, *sorted(lines[len(heading) :] + accepted), ""]))


def requirements(comfyui: Path, replacements: list[str]) -> list[str]:
    replaced = {Requirement(line).name for line in (*replacements, *PAGES)}
    lines = releases.requirements_of(comfyui)
    return [line for line in lines if re.split(r"[^\w.-]", line)[0] not in replaced] + replacements


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/test -s upstream --", description=__doc__, allow_abbrev=False)
    parser.add_argument("comfyui", type=Path, metavar="DIR", help="the folder that holds main.py")
    parser.add_argument(
        "--with",
        dest="replacements",
        action="append",
        default=[],
        metavar="PACKAGE==VERSION",
        help="in place of the version that this ComfyUI requires",
    )
    parser.add_argument(
        "--accept",
        nargs="*",
        metavar="PATCH",
        help="add these patches' new fingerprints, once you have read that they still compute the same; runs no test",
    )
    options, flags = parser.parse_known_args()
    comfyui = options.comfyui.resolve()
    if not (comfyui / "main.py").is_file():
        parser.error(f"{comfyui} is not a ComfyUI folder")
    try:
        packages = releases.install_requirements(requirements(comfyui, options.replacements), STORE)
    except releases.ReleaseError as error:
        sys.exit(str(error))
    search_path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"COMFYUI_PATH": str(comfyui), "PYTHONPATH": search_path}
    sys.path.insert(0, str(packages))
    report(comfyui, options.accept or [])
    if options.accept is not None:
        return 0
    return subprocess.run([sys.executable, "-m", "pytest", *TESTS, *flags], env=environment, cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
