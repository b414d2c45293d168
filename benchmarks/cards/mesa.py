"""Runs Python on Mesa's drivers with a simulated card, for which they compile kernels. The card executes nothing."""

import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import debian

_LIBRARIES = Path("usr/lib", sysconfig.get_config_var("MULTIARCH") or "")


@dataclass(frozen=True)
class Card:
    driver: str
    chip: str
    """Its name in Mesa's shims."""
    sold_as: str
    generation: int | None = None
    """AMD's number for the instruction set."""


CARDS = {
    "gfx803": Card("radeon", "polaris10", "RX 580", 8),
    "gfx900": Card("radeon", "vega10", "Vega 56 and 64", 9),
    "gfx906": Card("radeon", "vega20", "MI50, Radeon VII", 9),
    "gfx1010": Card("radeon", "navi10", "RX 5700", 10),
    "gfx1030": Card("radeon", "navi21", "RX 6800", 10),
    "RDNA3": Card("radeon", "navi31", "RX 7900", 11),
    "RDNA4": Card("radeon", "gfx1201", "RX 9070", 12),
    "IrisXe": Card("intel", "tgl", "Iris Xe"),
    "ArcA": Card("intel", "dg2", "Arc A770"),
    "ArcB": Card("intel", "bmg", "Arc B580"),
}
MESAS = {"newest": debian.BACKPORTS, "debian13": debian.STABLE}
# Debian 13's shim lacks these chips. Its RADV can still be told to compile for them, on a device with no memory.
_FORCED_FAMILIES = {"vega20": "vega20", "gfx1201": "gfx1200"}

_SHIM_SOURCES = [
    "intel/tools/intel_noop_drm_shim.c",
    "intel/dev/intel_device_info.c",
    "intel/dev/i915/intel_device_info.c",
    "intel/dev/intel_wa.c",
    "drm-shim/device.c",
    "drm-shim/drm_shim.c",
    "c11/impl/threads_posix.c",
    *(f"util/{name}.c" for name in ("anon_file", "futex", "hash_table", "log", "os_misc", "ralloc", "set")),
    *(f"util/{name}.c" for name in ("simple_mtx", "u_call_once", "u_debug", "u_process", "vma")),
]
_SHIM_DEFINES = [
    *("_GNU_SOURCE", "NDEBUG", "UTIL_ARCH_LITTLE_ENDIAN=1", "UTIL_ARCH_BIG_ENDIAN=0", "HAVE_PTHREAD", "HAVE_LIBDRM"),
    *("HAVE_STRUCT_TIMESPEC", "HAVE_LINUX_FUTEX_H", "HAVE_MEMFD_CREATE", "HAVE_SECURE_GETENV"),
    "HAVE_PROGRAM_INVOCATION_NAME",
]


def _build_intel_shim(folder: Path) -> None:
    """Debian packages AMD's shim alone, so Intel's is built from its source of Mesa. One build serves every Mesa."""
    debian.unpack(debian.STABLE, ["libdrm-dev"], folder / "libdrm")
    parts = ["include", "src/c11", "src/compiler", "src/drm-shim", "src/intel", "src/util"]
    debian.unpack_source(debian.STABLE, "mesa", parts, folder)
    run = partial(subprocess.run, check=True, cwd=folder / "src")
    dev = Path("intel/dev")
    run([sys.executable, *(dev / name for name in ("gen_wa_helpers.py", "mesa_defs.json", "intel_wa.h", "intel_wa.c"))])
    run([sys.executable, dev / "intel_device_info_gen_h.py", dev / "intel_device_info_gen.h"])
    with (folder / "src/util/format/u_format_gen.h").open("w") as header:
        run([sys.executable, "util/format/u_format_table.py", "util/format/u_format.yaml", "--enums"], stdout=header)
    includes = [".", "intel", "../include", "../libdrm/usr/include", "../libdrm/usr/include/libdrm"]
    options = ["-shared", "-fPIC", "-w", "-fvisibility=hidden", "-ffunction-sections", "-Wl,--gc-sections,-z,defs"]
    options += ["-Wl,--defsym=intel_device_info_from_json=0"]  # only for cards that a file describes
    options += [*(f"-I{path}" for path in includes), *(f"-D{name}" for name in _SHIM_DEFINES)]
    run(["cc", *options, *_SHIM_SOURCES, "-o", "../shim.so"])
    for name in ("libdrm", "include", "src"):
        shutil.rmtree(folder / name)


def python_on(card: Card, mesa: str) -> tuple[list[str], dict[str, str]]:
    """A command and its environment. It brings Debian 13's C library, so the machine's own may be older."""
    suite = MESAS[mesa]
    root = debian.made_once(suite, partial(debian.unpack, suite, ["mesa-vulkan-drivers", "mesa-drm-shim"]))
    libraries = root / _LIBRARIES
    if card.driver == "intel":
        shim = debian.made_once("intel-shim", _build_intel_shim) / "shim.so"
        preload, settings = ["--preload", str(shim)], {"INTEL_STUB_GPU_PLATFORM": card.chip}
    elif suite == debian.STABLE and card.chip in _FORCED_FAMILIES:
        preload, settings = [], {"RADV_FORCE_FAMILY": _FORCED_FAMILIES[card.chip]}
    else:
        preload, settings = ["--preload", str(libraries / "libamdgpu_noop_drm_shim.so")], {"AMDGPU_GPU_ID": card.chip}
    [loader] = libraries.glob("ld-linux-*")
    [driver] = root.glob(f"usr/share/vulkan/icd.d/{card.driver}_icd*.json")
    search = os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")]))
    command = [str(loader), "--library-path", search, *preload, sys.executable]
    ours = {name: value for name, value in os.environ.items() if name not in ("PYTORCH_VULKAN_DEVICE", "VKRT_VALIDATE")}
    return command, ours | settings | {"VK_DRIVER_FILES": str(driver), "VKRT_STRICT": "1"}
