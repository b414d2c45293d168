"""enter.py DRIVERS COMMAND...: runs a command of the Nix package, joined to this machine's GPUs and data folder.

DRIVERS is the folder with the manifests of the pinned Mesa. It is a separate program because the dynamic linker reads
LD_LIBRARY_PATH only when a process starts.
"""

import os
import platform
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

# Where distributions and NVIDIA's container toolkit put the driver. On NixOS its manifest has a full path instead.
HOST_LIBRARIES = [
    Path(f"/usr/lib/{platform.machine()}-linux-gnu"),
    Path("/usr/lib64"),
    Path("/usr/lib"),
    Path("/usr/local/nvidia/lib64"),
]
NVIDIA_LIBRARIES = ["libGLX_nvidia.so*", "libEGL_nvidia.so*", "libnvidia-*.so*"]


def link_nvidia(host_libraries: Iterable[Path], cache: Path) -> Path | None:
    """A folder of links to NVIDIA's libraries alone. The host's own folder would also bring its libc."""
    host = next((folder for folder in host_libraries if any(folder.glob(NVIDIA_LIBRARIES[0]))), None)
    if host is None:
        return None
    links = cache / "comfyui-vulkan" / "nvidia" / host.relative_to("/")
    links.mkdir(parents=True, exist_ok=True)
    for pattern in NVIDIA_LIBRARIES:
        for library in host.glob(pattern):
            with suppress(FileExistsError):
                (links / library.name).symlink_to(library)
    return links


def variables(inherited: Mapping[str, str], drivers: str, host_libraries: Iterable[Path]) -> dict[str, str]:
    result = dict(inherited)

    def append(name: str, value: object, separator: str = ":") -> None:
        result[name] = f"{result[name]}{separator}{value}" if result.get(name) else str(value)

    def xdg_folder(name: str, default: str) -> Path:
        return Path(inherited.get(name) or os.path.expanduser(default))

    if not inherited.get("COMFYUI_VULKAN_DATA"):
        result["COMFYUI_VULKAN_DATA"] = str(xdg_folder("XDG_DATA_HOME", "~/.local/share") / "comfyui-vulkan")
    if not any(inherited.get(name) for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES")):
        result["VK_ADD_DRIVER_FILES"] = drivers
        # The host's Mesa may need another glibc. Where it does load, each card would be listed twice.
        append("VK_LOADER_DRIVERS_DISABLE", "radeon_icd*,intel_icd*,lvp_icd*", ",")
    try:
        if links := link_nvidia(host_libraries, xdg_folder("XDG_CACHE_HOME", "~/.cache")):
            append("LD_LIBRARY_PATH", links)
    except OSError as error:
        print(f"[comfyui-vulkan] NVIDIA's driver cannot be used without a cache folder: {error}", file=sys.stderr)
    return result


if __name__ == "__main__":
    os.execve(sys.argv[2], sys.argv[2:], variables(os.environ, sys.argv[1], HOST_LIBRARIES))
