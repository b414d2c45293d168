"""scripts\\run.cmd and what it sets up, under Debian 13's Wine, on lavapipe.

It takes gigabytes, which stay in .deps/wine, so only `scripts/test -s windows` collects this file.
"""

import asyncio
import shutil
import subprocess
import threading
from xmlrpc.server import SimpleXMLRPCServer

import pytest
import rattler
import requests
import torch
from rattler.index import index_fs
from safetensors.torch import load_file, save_file

from packaging_checks import debian
from scripts import provision
from testbed.seeded import write_checkpoints, write_lora
from testbed.server import Server, node, psnr, text_to_image
from vk_runtime import VulkanError
from vk_runtime.driver.compiler import compiler

SYSTEM = provision.DEPS / "wine"
DRIVE = SYSTEM / "root/.wine/drive_c"
CHECKOUT = DRIVE / "My Programs/comfyui-vulkan"
MIRROR = DRIVE / "mirror"
DATA = DRIVE / "users/root/AppData/Local/comfyui-vulkan"


def windows_path(path):
    return "C:\\" + str(path.relative_to(DRIVE)).replace("/", "\\")


class Wine:
    """Each command gets its own Wine and screen, which end with it."""

    def __init__(self, bwrap, shaderc):
        variables = {
            "HOME": "/root",
            "USER": "root",
            "LANG": "C.UTF-8",
            "PATH": "/usr/bin",
            "WINEDEBUG": "-all",
            # Wine's C and C++ runtimes lack what PyTorch calls, WMI fails, and the debugger would wait for a user.
            "WINEDLLOVERRIDES": "ucrtbase,msvcp140=n,b;_wmi.pyd,mscoree,mshtml,winedbg.exe=",
            "WINEPATH": r"C:\Python;C:\Python\Library\bin",
            "KMP_AFFINITY": "disabled",  # OpenMP would ask for the NUMA nodes, which Wine does not implement
            "PYTHONPATH": windows_path(CHECKOUT / "tests/packaging_checks/wine_site"),
            "PYTHONUNBUFFERED": "1",
            "CONDA_CHANNEL_ALIAS": f"file:///C:/{MIRROR.name}",
            "VKRT_SHADERC": shaderc,
            "VKRT_STRICT": "1",
            "VKRT_VALIDATE": "0",
            **dict.fromkeys(debian.TRUST, f"Z:{debian.CERTIFICATES}"),
        }
        self.enter = [bwrap, "--bind", SYSTEM, "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
        self.enter += ["--ro-bind", "/sys", "/sys", "--unshare-pid", "--die-with-parent", "--clearenv"]
        for name in ("/etc/hosts", "/etc/resolv.conf"):
            self.enter += ["--ro-bind", name, name]
        for name, value in variables.items():
            self.enter += ["--setenv", name, value]

    def command(self, *words):
        """As typed into cmd.exe, in the checkout."""
        return [*self.enter, "--chdir", "/" / CHECKOUT.relative_to(SYSTEM), "xvfb-run", "wine", "cmd", "/c", *words]

    def run(self, *words):
        return subprocess.run(self.command(r"scripts\env.cmd", *words), stdin=subprocess.DEVNULL).returncode


@pytest.fixture(scope="session")
def shaderc():
    """The address of this process's shaderc. See wine_site/sitecustomize.py."""

    def translate(source):
        try:
            return False, compiler()._translate(source)
        except VulkanError as error:
            return True, str(error).encode()

    with SimpleXMLRPCServer(("127.0.0.1", 0), logRequests=False, use_builtin_types=True) as server:
        server.register_function(translate)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


async def install_python():
    """It stands in for the user's own, and its packages make the mirror of conda-forge that set-up uses.

    Wine cannot download from conda-forge wherever it fails to learn whether a certificate has been revoked.
    """
    wanted = [provision.PYTHON_PACKAGE, "pip"]
    windows = [
        rattler.GenericVirtualPackage(rattler.PackageName("__win"), rattler.Version("10"), rattler.BuildString("0"))
    ]
    records = await rattler.solve(["conda-forge"], wanted, platforms=["win-64", "noarch"], virtual_packages=windows)
    await rattler.install(records, DRIVE / "Python", platform=rattler.Subdir("win-64"), show_progress=False)
    for record in records:
        archive = MIRROR / "conda-forge" / record.subdir / record.file_name
        archive.parent.mkdir(parents=True, exist_ok=True)
        archive.write_bytes(requests.get(record.url, timeout=120).content)
    await index_fs(MIRROR / "conda-forge")


@pytest.fixture(scope="session")
def wine(tools, shaderc):
    wine = Wine(tools / "bwrap", shaderc)

    def install():
        shutil.rmtree(SYSTEM, ignore_errors=True)
        debian.bootstrap(SYSTEM, "wine", "wine64", "xvfb", "xauth", "mesa-vulkan-drivers")
        subprocess.run([*wine.enter, "xvfb-run", "sh", "-c", "wine wineboot && wineserver --wait"], check=True)
        asyncio.run(install_python())

    provision.provision(lambda: provision.step("Wine", SYSTEM, lambda: ["Debian 13", provision.PYTHON], install))
    for entry in CHECKOUT.glob("*"):
        if entry.is_dir() and entry.name != ".deps":
            shutil.rmtree(entry)
    debian.copy_checkout(CHECKOUT)
    assert wine.run("python", "-c", "import torch, sys; sys.exit(7 if torch.version.cuda is None else 1)") == 7
    return wine


def test_modelutils_merges_on_the_gpu_and_replaces_its_output(wine):
    folder = DRIVE / "Mod\xe8les de moi"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    save_file({"layer.weight": a}, folder / "a.safetensors")
    save_file({"layer.weight": b}, folder / "b.safetensors")
    first, second, merged = (windows_path(folder / f"{name}.safetensors") for name in ("a", "b", "merged"))
    for alpha in (0.25, 0.5):
        flags = ["--alpha", str(alpha), "--device", "vk", "--overwrite", "-o", merged]
        assert wine.run("modelutils", "merge", first, second, *flags) == 0
        torch.testing.assert_close(load_file(folder / "merged.safetensors")["layer.weight"], torch.lerp(a, b, alpha))
    assert len(list(folder.iterdir())) == 3


def test_the_lock_and_ctrl_c(wine):
    assert wine.run("python", r"tests\packaging_checks\wine_site\console.py") == 0


def test_the_managers_restart_keeps_the_arguments(wine):
    log = DRIVE / "my restarts.txt"
    log.unlink(missing_ok=True)
    assert wine.run("python", r"tests\packaging_checks\wine_site\restart.py", windows_path(log)) == 0
    assert log.read_text() == "first\nsecond\n"


def test_the_runtimes_tests_pass(wine):
    assert wine.run("python", "-m", "pip", "install", "--quiet", *provision.GROUPS["dev"]) == 0
    assert wine.run("python", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", r"tests\runtime") == 0


# The server comes last, as only one Wine may run at a time.


@pytest.fixture(scope="module")
def models():
    shutil.rmtree(DATA, ignore_errors=True)
    write_checkpoints(DATA / "models", "sd15", tiny=True)
    return DATA / "models"


@pytest.fixture(scope="module")
def server(wine, models):
    """With the default data folder, and a custom node that has a requirement."""
    pack = DATA / "custom_nodes" / "my pack"
    pack.mkdir(parents=True)
    (pack / "requirements.txt").write_text("six\n")
    (pack / "__init__.py").write_text("import six\nNODE_CLASS_MAPPINGS = {}\n")
    command = debian.as_launcher(wine.command(r"scripts\run.cmd"))
    with Server(DATA, "--force-fp32", python=command, front_end=True) as server:
        yield server


def test_a_workflow_gives_the_picture_of_stock_comfyui_on_linux(server, models, tmp_path):
    outcome = server.run(text_to_image())
    assert outcome.ran_on_gpu
    assert server.get("/system_stats")["system"]["os"] == "win32"
    assert "Traceback" not in server.log and "IMPORT FAILED" not in server.log, server.log
    assert list(DATA.glob("python/*/Lib/site-packages/six.py"))
    assert (DATA / "user/comfyui.db").is_file()
    with Server(tmp_path, "--cpu", vulkan=None, models=models) as stock:
        assert psnr(outcome.tensor("pixels"), stock.run(text_to_image()).tensor("pixels")) > 66


def test_a_node_overwrites_a_lora_that_is_in_use(server, models):
    """Windows lets nobody replace a file while it is mapped."""
    write_lora(models / "checkpoints/sd15.safetensors", models / "loras/part.safetensors")
    merge = node(
        "ModelUtilsLoraMerge", lora_1="part.safetensors", lora_2="part.safetensors", output_name="whole", overwrite=True
    )
    lora = node("LoraLoaderModelOnly", model=["loader", 0], lora_name="whole.safetensors", strength_model=1.0)
    pictures = []
    for strength in (1.0, -3.0):
        merge["inputs"]["strength_1"] = strength
        server.run({"merge": merge})
        pictures.append(server.run(text_to_image(steps=1, model=["lora", 0]) | {"lora": lora}).tensor("pixels"))
    assert psnr(*pictures) < 50
    assert server.get("/models/loras") == ["part.safetensors", "whole.safetensors"]

    server.forget_models()
    server.run({"merge": merge | {"inputs": merge["inputs"] | {"strength_1": 2.0}}})
    assert len(list((models / "loras").iterdir())) == 2
