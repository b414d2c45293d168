"""One pip command, in a new environment, for a user's own ComfyUI folder.

Each environment takes minutes and gigabytes, so only `scripts/test -s installed` collects this file.
"""

import os
import shutil
import subprocess
import venv

import pytest

from scripts.provision import COMFYUI, PINS, ROOT
from testbed.seeded import write_checkpoints
from testbed.server import Server, psnr, text_to_image

SOURCES = {"wheels": sorted(ROOT.glob("dist/*.whl")), "git": [f"git+{ROOT.as_uri()}"]}
WHERE = "import comfyui_vulkan as a, modelutils as b, qlinear_op as c, vk_runtime as d; print(a, b, c, d, sep='\\n')"


@pytest.fixture
def environment(tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize("source", SOURCES)
def test_runs_a_workflow_in_the_users_own_folder(source, environment, tmp_path):
    comfyui = shutil.copytree(COMFYUI, tmp_path / "My ComfyUI", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "testbed/probe_nodes.py", comfyui / "custom_nodes")
    write_checkpoints(comfyui / "models", "sd15", tiny=True)
    python = str(environment / "bin/python")

    install = [python, "-m", "pip", "install", "--no-compile", *SOURCES[source], "-r", comfyui / "requirements.txt"]
    subprocess.run([*install, f"torch=={PINS['tests']['torch']}"], cwd=tmp_path, check=True)
    places = subprocess.check_output([python, "-c", WHERE], cwd=tmp_path, text=True).splitlines()
    assert [str(environment) in place for place in places] == [True] * 4, places
    for command in ("comfyui-vulkan", "modelutils"):
        subprocess.run([environment / "bin" / command, "--help"], cwd=tmp_path, check=True)

    own_folder = {"COMFYUI_PATH": str(comfyui), "COMFYUI_VULKAN_DATA": "", "VKRT_STRICT": "1"}
    with Server(tmp_path / "log", "--force-fp32", environment=own_folder, python=[python]) as server:
        outcome = server.run(text_to_image())
        picture = outcome.tensor("pixels")
    assert outcome.calls["gpu"]["convolution"] > 0
    assert any(name.endswith(".png") for name in os.listdir(comfyui / "output"))

    with Server(tmp_path / "stock", "--cpu", vulkan=None, models=comfyui / "models") as stock:
        assert psnr(picture, stock.run(text_to_image()).tensor("pixels")) > 66


def test_the_runtime_alone_runs_trained_models(environment, tmp_path):
    python = environment / "bin/python"
    (wheel,) = ROOT.glob("dist/comfyui_vulkan_runtime-*.whl")
    subprocess.run([python, "-m", "pip", "install", "--no-compile", wheel, "transformers"], cwd=tmp_path, check=True)
    subprocess.run([python, ROOT / "tests/packaging_checks/trained_models.py"], cwd=tmp_path, check=True)
