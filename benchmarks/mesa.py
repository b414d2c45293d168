"""Runs Python on Mesa's RADV with a make-believe AMD card, which compiles kernels and executes nothing."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

_ROOT = Path(__file__).parents[1] / ".deps" / "mesa"
_LIBRARIES = Path("usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
_SHIM = "libamdgpu_noop_drm_shim.so"


def _unpack_debian_13() -> None:
    """Takes Mesa and all that it needs from the mirror that this machine's apt uses. Needs no root."""
    listed = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirror = next(uri for uri in subprocess.check_output(listed, text=True).split() if uri.endswith("/debian/"))
    state = _ROOT / "apt"
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    keyring = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
    (state / "sources.list").write_text(
        "".join(f"deb {keyring} {mirror} trixie{part} main\n" for part in ("", "-backports"))
    )
    settings = {"State": state, "State::status": state / "status", "Cache": state}
    settings |= {"Etc::sourcelist": state / "sources.list", "Etc::sourceparts": state / "none"}
    apt = ["apt-get", "-qq", *(f"-oDir::{name}={path}" for name, path in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    wanted = ["-t", "trixie-backports", "mesa-vulkan-drivers", "mesa-drm-shim"]
    subprocess.run([*apt, "install", "--yes", "--download-only", "--no-install-recommends", *wanted], check=True)
    for package in sorted(state.glob("archives/*.deb"), key=lambda path: path.name.startswith("mesa-drm-shim")):
        subprocess.run(["dpkg", "-x", package, _ROOT], check=True)


def python_on(card: str) -> tuple[list[str], dict[str, str]]:
    """A command and its environment. `card` is a name that Mesa's shim knows, such as vega20."""
    root = Path("/") if Path("/", _LIBRARIES, _SHIM).exists() else _ROOT
    libraries = root / _LIBRARIES
    if not (libraries / _SHIM).exists():
        print("Fetching Mesa with its driver shim from Debian 13.", file=sys.stderr)
        _unpack_debian_13()
    [loader] = libraries.glob("ld-linux-*")
    search = os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")]))
    command = [str(loader), "--library-path", search, "--preload", str(libraries / _SHIM), sys.executable]
    [driver] = root.glob("usr/share/vulkan/icd.d/radeon_icd*.json")
    return command, os.environ | {"AMDGPU_GPU_ID": card, "VK_DRIVER_FILES": str(driver), "VKRT_VALIDATE": "0"}
