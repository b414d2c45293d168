"""Runs a command with the project's Python, ComfyUI and shaderc at hand.

scripts/env COMMAND...           in the small environment that runs ComfyUI
scripts/env --test COMMAND...    in the tests' environment. Its own tools, such as pytest, need no --test
scripts/env --serve FLAG...      what scripts/run does
"""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import provision
from provision import COMFYUI, LINKS, NATIVE, SHADERC, SMALL, TESTS, WINDOWS

TEST_TOOLS = {"mypy", "nox", "pytest", "ruff"}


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


def variables(inherited: Mapping[str, str], shaderc: Path, *commands: Path) -> dict[str, str]:
    return {
        **inherited,
        "COMFYUI_PATH": inherited.get("COMFYUI_PATH") or str(COMFYUI),
        "VKRT_SHADERC": inherited.get("VKRT_SHADERC") or str(shaderc),
        # Set-up compiles nothing, so without a cache every start would compile PyTorch's modules again.
        "PYTHONDONTWRITEBYTECODE": "",
        # Our Pythons are no virtual environments, so they would see what `pip install --user` has left.
        "PYTHONNOUSERSITE": "1",
        "PATH": search_path(*map(str, commands), inherited.get("PATH", os.defpath)),
    }


def small_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    if WINDOWS:
        commands = [SMALL.prefix / folder for folder in ("", "Scripts", "Library/bin")]
        # A log that is sent to a file would be in the local code page, which lacks the characters of progress bars.
        return {"PYTHONUTF8": "1", **variables(inherited, SHADERC / "Library/bin/shaderc.dll", *commands)}
    return variables(inherited, SHADERC / "lib/libshaderc.so", SMALL.python.parent)


def test_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    return {
        **variables(inherited, NATIVE / "lib/libshaderc.so", TESTS.python.parent),
        "LD_LIBRARY_PATH": search_path(*library_folders(), inherited.get("LD_LIBRARY_PATH", "")),
        # The Vulkan loader finds lavapipe and the validation layer here. Coming last, they load after the host's
        # drivers, which therefore bind to the host's own libdrm and LLVM.
        "XDG_DATA_DIRS": search_path(
            inherited.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share", str(NATIVE / "share")
        ),
    }


def default_data_folder() -> Path:
    variable, usual = ("LOCALAPPDATA", "~/AppData/Local") if WINDOWS else ("XDG_DATA_HOME", "~/.local/share")
    return Path(os.environ.get(variable) or os.path.expanduser(usual), "comfyui-vulkan")


def hand_over(command: list[str], environment: dict[str, str]) -> NoReturn:
    """The command gets the terminal, Ctrl+C and the last word on the exit status."""
    program = shutil.which(command[0], path=environment["PATH"])
    if program is None:
        sys.exit(f"scripts/env: there is no command {command[0]}.")
    if sys.platform == "win32":  # where exec would return to the shell at once
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(subprocess.call([program, *command[1:]], env=environment))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
    os.execve(program, [program, *command[1:]], environment)


def main(arguments: list[str]) -> None:
    inherited = dict(os.environ)
    match arguments:
        case ["--serve", *flags]:
            testing, command = False, ["comfyui-vulkan", *flags]
            inherited["COMFYUI_VULKAN_DATA"] = inherited.get("COMFYUI_VULKAN_DATA") or str(default_data_folder())
        case ["--test", _, *_]:
            testing, command = True, arguments[1:]
        case [name, *_] if not name.startswith("-"):
            testing, command = name in TEST_TOOLS and not WINDOWS, arguments
        case _:
            sys.exit(__doc__)
    if testing and WINDOWS:
        sys.exit("scripts/env: the tests' environment needs Linux.")
    try:
        provision.provision(provision.set_up_tests if testing else provision.set_up_small)
    except (provision.SetupError, OSError) as error:
        sys.exit(f"scripts/env: {error}\nRun the same command again to go on from there.")
    except KeyboardInterrupt:
        sys.exit("scripts/env: interrupted. Run the same command again to go on from there.")
    try:
        hand_over(command, test_variables(inherited) if testing else small_variables(inherited))
    except OSError as error:
        sys.exit(f"scripts/env: cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
