"""Runs a command with the project's Python, ComfyUI, shaderc and a Vulkan driver at hand."""

import ctypes
import os
import re
import signal
import sys
from pathlib import Path

from provision import COMFYUI, LINKS, NATIVE, VENV, SetupError, provision


def release(library: Path) -> tuple[int, ...]:
    """The numbers that end a shared library's real name: (6, 0, 30) for libstdc++.so.6.0.30."""
    return tuple(int(number) for number in re.findall(r"\d+", library.resolve().name.partition(".so")[2]))


def host_release(soname: str) -> tuple[int, ...]:
    """The release that the dynamic linker finds unaided, or () if it finds none."""
    try:
        ctypes.CDLL(soname)
    except OSError:
        return ()
    mapped = (Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines())
    return max((release(path) for path in mapped if path.name.startswith(soname)), default=())


def library_folders() -> list[str]:
    """Folders with the few libraries that are loaded by bare name, where ours is newer than the host's.

    The rest of .deps/native/lib stays off the search path, where it would shadow what the host's drivers need.
    """
    return [
        str(folder)
        for folder in sorted(LINKS.iterdir())
        if not (version := release(folder / folder.name)) or version > host_release(folder.name)
    ]


def search_path(*entries: str) -> str:
    return os.pathsep.join(dict.fromkeys(part for entry in entries for part in entry.split(os.pathsep) if part))


def variables() -> dict[str, str]:
    inherited = os.environ
    return {
        "COMFYUI_PATH": str(COMFYUI),
        "VKRT_SHADERC": str(NATIVE / "lib/libshaderc.so"),
        **inherited,
        # Set-up compiles nothing, so without a cache every start would compile PyTorch's modules again.
        "PYTHONDONTWRITEBYTECODE": "",
        "VIRTUAL_ENV": str(VENV),
        "PATH": search_path(str(VENV / "bin"), inherited.get("PATH", os.defpath)),
        "LD_LIBRARY_PATH": search_path(*library_folders(), inherited.get("LD_LIBRARY_PATH", "")),
        # The Vulkan loader finds lavapipe and the validation layer here. Coming last, they load after the host's
        # drivers, which therefore bind to the host's own libdrm and LLVM.
        "XDG_DATA_DIRS": search_path(
            inherited.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share", str(NATIVE / "share")
        ),
    }


def main(command: list[str]) -> None:
    if not command:
        sys.exit("Usage: scripts/env COMMAND...")
    try:
        provision()
    except SetupError as error:
        sys.exit(f"scripts/env: {error} Run the same command again to go on from there.")
    except KeyboardInterrupt:
        sys.exit("scripts/env: interrupted. Run the same command again to go on from there.")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
    try:
        os.execvpe(command[0], command, variables())
    except OSError as error:
        sys.exit(f"scripts/env: cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
