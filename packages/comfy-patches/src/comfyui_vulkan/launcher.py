"""The `comfyui-vulkan` command: ComfyUI's own main.py, with our patches."""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import get_args

import platformdirs

from comfyui_vulkan import node_environment, patching, releases
from comfyui_vulkan.log import PREFIX
from comfyui_vulkan.patches import PATCHES
from comfyui_vulkan.session import Mode, Session


def prepare(session: Session, flags: Sequence[str] = ()) -> None:
    """Makes ComfyUI importable in this process, patched, and configured by its command-line `flags`."""
    if session.data:
        _redirect_bytecode(session.comfyui, session.data / "python" / "bytecode")
        flags = [*_use_data_folder(session.data, session.release), *flags]
    sys.argv = [str(session.comfyui / "main.py"), *flags]
    sys.path.insert(0, str(session.comfyui))
    patching.install(PATCHES, session)

    import comfy.options

    comfy.options.enable_args_parsing()


def _use_data_folder(data: Path, release: str | None) -> list[str]:
    """Creates the folder, and returns the flags that keep ComfyUI from writing anywhere else."""
    for name in ("custom_nodes", "input", "output", "user"):
        (data / name).mkdir(parents=True, exist_ok=True)
    # A newer ComfyUI migrates its database, which the pinned one then cannot open.
    database = data / "user" / (f"comfyui-{release}.db" if release else "comfyui.db")
    flags = ["--base-directory", str(data), "--database-url", f"sqlite:///{database}"]
    if (model_paths := data / "extra_model_paths.yaml").is_file():
        flags += [f"--extra-model-paths-config={model_paths}"]
    return flags


def _redirect_bytecode(tree: Path, folder: Path) -> None:
    """Like PYTHONPYCACHEPREFIX, but for one tree, so that other packages keep the bytecode that they came with."""
    if sys.dont_write_bytecode or not os.access(tree, os.W_OK):
        return
    get_code = SourceFileLoader.get_code

    def redirected(loader: SourceFileLoader, name: str) -> CodeType | None:
        usual = sys.pycache_prefix
        sys.pycache_prefix = str(folder) if Path(loader.path).is_relative_to(tree) else usual
        try:
            return get_code(loader, name)
        finally:
            sys.pycache_prefix = usual

    SourceFileLoader.get_code = redirected  # type: ignore[method-assign, assignment]


def _folder(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _session(mode: Mode, comfyui: str) -> Session:
    data = _folder(named) if (named := os.environ.get("COMFYUI_VULKAN_DATA")) else None
    if not releases.is_release(comfyui):
        return Session(mode, _folder(comfyui), data)
    data = data or platformdirs.user_data_path("comfyui-vulkan", appauthor=False)  # or models would go with a release
    return Session(mode, releases.prepare(comfyui, data / "releases"), data, release=comfyui)


def main() -> None:
    if sys.argv[1:2] == ["tune"]:
        from comfyui_vulkan import tune  # imports PyTorch, which otherwise ComfyUI must do first

        sys.exit(tune.main(sys.argv[2:]))
    parser = argparse.ArgumentParser(
        prog="comfyui-vulkan",
        description="Starts ComfyUI on a Vulkan GPU. Every other flag is ComfyUI's own.",
        epilog="COMFYUI_VULKAN_DATA names a folder for models, outputs, settings and custom nodes. "
        "Without it they stay in the ComfyUI folder. `comfyui-vulkan tune` finds the fastest tiles for your card.",
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument(
        "--vulkan",
        nargs="?",
        choices=get_args(Mode),
        const="auto",
        default="auto",
        help="auto takes a GPU that beats the CPU; force takes any Vulkan device; off takes the CPU",
    )
    parser.add_argument(
        "--comfyui",
        metavar="DIR|latest|vX.Y.Z",
        default=os.environ.get("COMFYUI_PATH") or None,
        help="the folder that holds ComfyUI's main.py (default: COMFYUI_PATH), or a release to fetch",
    )
    options, flags = parser.parse_known_args()
    if {"-h", "--help"} & set(flags):
        print(parser.format_help())  # ComfyUI's own help follows
        if options.comfyui is None:
            return
    if options.comfyui is None:
        parser.error("say where ComfyUI is, with --comfyui DIR or COMFYUI_PATH")
    try:
        session = _session(options.vulkan, options.comfyui)
        if not all((session.comfyui / name).exists() for name in ("main.py", "comfy")):
            parser.error(f"{session.comfyui} is not a ComfyUI folder: it must hold main.py and comfy/")
        prepare(session, flags)
    except releases.ReleaseError as error:
        sys.exit(f"{PREFIX} {error}")
    except OSError as error:
        parser.error(f"cannot create the data folder that COMFYUI_VULKAN_DATA names: {error}")
    node_environment.activate(session)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
