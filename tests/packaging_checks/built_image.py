"""The Containerfile, built by buildah and run as its unprivileged user, on Debian's lavapipe.

It takes minutes and gigabytes, so only `scripts/test -s image` collects this file. No registry is asked for the base
image: mmdebstrap makes one of the same name.
"""

import json
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from packaging_checks import debian
from scripts.provision import PINS, ROOT
from testbed.seeded import write_checkpoints
from testbed.server import Server, psnr, text_to_image

BASE = re.search(r"^FROM (\S+)", (ROOT / "Containerfile").read_text(), re.MULTILINE)[1]


class Buildah:
    """With storage of its own, and needing neither overlays nor a container runtime."""

    def __init__(self, folder):
        self.command = ["buildah", "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"]

    def __call__(self, *arguments):
        return subprocess.check_output([*self.command, *arguments], text=True).strip()

    def inside(self, *options):
        return [*self.command, "run", "--isolation=chroot", *options, "container", "--"]


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    assert shutil.which("buildah"), "This check needs buildah."
    folder = tmp_path_factory.mktemp("image")
    buildah = Buildah(folder)
    try:
        debian.bootstrap(folder / "base.tar")
        base = buildah("from", "scratch")
        buildah("add", base, folder / "base.tar")
        trust = [f"--env={name}={debian.CERTIFICATES}" for name in debian.TRUST]
        buildah("config", f"--env=PATH=/usr/sbin:{os.defpath}", *trust, base)
        buildah("commit", "--rm", base, BASE)
        build = ["build", "--isolation=chroot", "--pull-never", "--format=docker", "--tag=comfyui-vulkan", ROOT]
        subprocess.run([*buildah.command, *build], check=True)
        buildah("from", "--pull-never", "--name=container", "comfyui-vulkan")
        yield buildah
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def config(buildah):
    return json.loads(buildah("inspect", "--type=image", "comfyui-vulkan"))["Docker"]["config"]


@pytest.fixture
def run(buildah, config):
    return lambda *command: subprocess.check_output([*buildah.inside(), *config["Entrypoint"], *command], text=True)


def test_it_starts_as_the_nix_image_does(config, evaluate):
    shared = evaluate("import ./nix/image-config.nix")
    assert set(shared.pop("Env")) <= set(config["Env"])
    for name in ("Labels", "Healthcheck"):
        assert shared.pop(name).items() <= config[name].items()
    assert shared == {name: config[name] for name in shared}


def test_the_set_up_is_small_and_only_for_running(run):
    size = int(run("du", "--summarize", "--block-size=1", "/opt/comfyui-vulkan/.deps").split()[0])
    print(f".deps takes {size / 1e9:.2f} GB")
    assert size < 2.5e9
    installed = {
        entry["name"]: entry["version"] for entry in json.loads(run("python", "-m", "pip", "list", "--format=json"))
    }
    assert installed["torch"] == PINS["linux"]["torch"]
    assert not [name for name in installed if re.match("nvidia|cuda|triton|pytest|playwright", name)]


def test_the_doctor_finds_a_recent_mesa(run):
    assert run("id", "-u") == "1000\n"
    (device,) = json.loads(run("python", "-m", "comfyui_vulkan"))["devices"]
    release = re.search(r"Mesa (\d+)\.(\d+)", device["adapter"]["driver_info"]).groups()
    assert tuple(map(int, release)) >= (26, 1)
    assert all(test["summary"].startswith("passed") for test in device["self_tests"].values())


def test_the_drivers_of_real_cards_load_beside_our_libraries(run):
    run("python", "-c", "import torch, ctypes; [ctypes.CDLL(f'libvulkan_{name}.so') for name in ('radeon', 'intel')]")


def test_a_workflow_gives_the_picture_of_stock_comfyui(buildah, config, tmp_path):
    data = tmp_path / "data"
    write_checkpoints(data / "models", "sd15", tiny=True)
    (data / "custom_nodes").mkdir()
    subprocess.run(["chown", "-R", config["User"], data], check=True)
    # buildah would hide a mount at /data under the image's own volume.
    inside = buildah.inside(f"--volume={data}:/mnt", "--env=COMFYUI_VULKAN_DATA=/mnt", "--env=VKRT_STRICT=1")
    entry = debian.as_launcher(["env", "--default-signal", *inside, *config["Entrypoint"]])
    with Server(data, "--force-fp32", "--listen=127.0.0.1", python=entry, front_end=True) as server:
        try:
            outcome = server.run(text_to_image())
            picture = outcome.tensor("pixels")
            check = [word.replace("http://127.0.0.1:8188", server.url) for word in config["Healthcheck"]["Test"][1:]]
            subprocess.run([*inside, *check], check=True)
        finally:
            for child in psutil.Process(server.process.pid).children(recursive=True):
                if child.cmdline()[1:2] == ["/bin/comfyui-vulkan"]:  # not buildah's own go-between
                    child.send_signal(getattr(signal, config["StopSignal"]))
        assert server.process.wait(120) == 0
    assert outcome.ran_on_gpu
    assert "Traceback" not in server.log and "IMPORT FAILED" not in server.log, server.log
    assert (data / "output/picture_00001_.png").stat().st_uid == 1000

    with Server(tmp_path / "stock", "--cpu", vulkan=None, models=data / "models") as stock:
        assert psnr(picture, stock.run(text_to_image()).tensor("pixels")) > 66
