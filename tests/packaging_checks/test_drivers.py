"""Which drivers and libraries scripts/env and the Nix package let a process see."""

import json
import os
import subprocess
import sys

import pytest

from nix import enter
from scripts.provision import NATIVE, ROOT

LIST_DEVICES = """
import vulkan
print(len(vulkan.vkEnumeratePhysicalDevices(vulkan.vkCreateInstance(vulkan.VkInstanceCreateInfo(), None))))
"""


def add_driver(folder, name):
    """Installs lavapipe once more, under another driver's name."""
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"lib{name}.so"
    library.write_bytes((NATIVE / "lib/libvulkan_lvp.so").read_bytes())
    manifest = {"file_format_version": "1.0.1", "ICD": {"library_path": str(library), "api_version": "1.4.0"}}
    (folder / f"{name}.json").write_text(json.dumps(manifest))


def count_devices(*launcher, host):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    variables |= {"XDG_DATA_DIRS": str(host), "XDG_CACHE_HOME": str(host), "LD_LIBRARY_PATH": str(NATIVE / "lib")}
    variables["VK_LOADER_DRIVERS_DISABLE"] = "none"
    return int(subprocess.check_output([*launcher, sys.executable, "-c", LIST_DEVICES], env=variables))


@pytest.mark.parametrize(("host_driver", "added"), [("nvidia_icd", 1), ("radeon_icd.x86_64", 0)])
def test_pinned_mesa_replaces_the_hosts_mesa_and_no_other_driver(tmp_path, host_driver, added):
    add_driver(tmp_path / "pinned", "pinned_radeon")
    launcher = [sys.executable, ROOT / "nix/enter.py", tmp_path / "pinned"]
    before = count_devices(*launcher, host=tmp_path)
    add_driver(tmp_path / "vulkan/icd.d", host_driver)
    assert count_devices(*launcher, host=tmp_path) == before + added


def test_scripts_env_keeps_the_hosts_drivers(tmp_path):
    before = count_devices(ROOT / "scripts/env", "--test", host=tmp_path)
    add_driver(tmp_path / "vulkan/icd.d", "radeon_icd")
    assert count_devices(ROOT / "scripts/env", "--test", host=tmp_path) == before + 1


def test_only_nvidias_libraries_join_the_search_path(tmp_path):
    host = tmp_path / "lib64"
    host.mkdir()
    nvidia = {"libGLX_nvidia.so.0", "libnvidia-glcore.so.580.1"}
    for name in (*nvidia, "libc.so.6"):
        (host / name).touch()
    inherited = {"XDG_CACHE_HOME": str(tmp_path), "LD_LIBRARY_PATH": "/first"}
    for _ in range(2):
        first, links = enter.variables(inherited, "/pinned", [tmp_path / "absent", host])["LD_LIBRARY_PATH"].split(":")
        assert (first, set(os.listdir(links))) == ("/first", nvidia)


def test_the_users_own_settings_stand():
    inherited = {"VK_DRIVER_FILES": "/mine/lvp_icd.json", "COMFYUI_VULKAN_DATA": "/mine"}
    assert enter.variables(inherited, "/pinned", []) == inherited
    assert enter.variables({"XDG_DATA_HOME": "/xdg"}, "/pinned", [])["COMFYUI_VULKAN_DATA"] == "/xdg/comfyui-vulkan"
