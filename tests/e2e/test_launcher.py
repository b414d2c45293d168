"""The command itself: folders, a machine without a GPU, and other versions of ComfyUI."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from e2e.prompts import PACK_NODES, short_prompt
from e2e.trees import copy_of_comfyui
from lowbit.files import write_gguf
from testbed.server import node, text_to_image


def launch(*flags, **environment):
    command = [sys.executable, "-m", "comfyui_vulkan.launcher", *flags]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A writable ComfyUI, and the files that it has."""
    tree = copy_of_comfyui(tmp_path_factory.mktemp("checkout"))
    return tree, set(tree.rglob("*"))


@pytest.fixture(scope="module")
def cpu_server(start_server, checkout):
    environment = {"VK_DRIVER_FILES": "/nonexistent", "PYTHONDONTWRITEBYTECODE": ""}
    return start_server("--comfyui", str(checkout[0]), vulkan="auto", environment=environment, nodes=[PACK_NODES])


def test_no_gpu_and_a_data_folder(cpu_server, checkout):
    server, (tree, before) = cpu_server, checkout
    assert server.run(short_prompt()).picture().std() > 0.1
    assert "[comfyui-vulkan] running on the CPU: " in server.log
    assert "driver" in server.get("/vulkan/status")["report"]["problem"]
    assert any(name.startswith("ModelUtils") for name in server.get("/object_info"))

    assert set(tree.rglob("*")) == before
    for path in ("user/comfyui.db", "output/picture_00001_.png", "models/loras", "models/diffusion_models", "input"):
        assert (server.data / path).exists()


def test_gguf_overwritten_on_the_cpu(cpu_server, models):
    path = models / "diffusion_models" / "overwritten.gguf"
    weights = load_file(models / "checkpoints" / "sd15.safetensors")
    unet = {key.removeprefix("model.diffusion_model."): value for key, value in weights.items() if "diffusion_m" in key}
    write_gguf(path, unet, ["Q8_0"], "sd1")
    nodes = {
        "unet": node("VulkanGGUFDiffusionModelLoader", unet_name=path.name),
        "cp": node("Overwrites", model=["unet", 0], path=str(path), source="", when="in the sampler"),
    }
    outcome = cpu_server.run(short_prompt(model=["cp", 0]) | nodes, check=False)
    assert "overwritten.gguf was overwritten" in outcome.error
    assert not outcome.history["outputs"]


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ([], {"COMFYUI_PATH": ""}, "say where ComfyUI is"),
        (["--comfyui", "/nonexistent"], {}, "is not a ComfyUI folder"),
        (["--vulkan", "maybe"], {}, "invalid choice"),
        ([], {"COMFYUI_VULKAN_DATA": f"{__file__}/data"}, "cannot create the data folder"),
    ],
)
def test_bad_command_line(flags, environment, message):
    result = launch(*flags, **environment)
    assert result.returncode == 2
    assert message in result.stderr


def test_help_covers_both_programs():
    text = launch("--help", COMFYUI_VULKAN_DATA="").stdout
    assert "--vulkan" in text
    assert "--lowvram" in text


@pytest.mark.network
@pytest.mark.slow
def test_older_comfyui(start_server, stock, monkeypatch, tmp_path):
    """ComfyUI 0.24.0 gives on Vulkan the picture that the tested version gives on the CPU."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    import download

    older = {key: text.replace("2.6.0", "2.4.0") for key, text in download.PINS["comfyui"]["sdist"].items()}
    older["sha256"] = "d3b3431ce2a40be7213a329ec8874e72f2bd2faf199ace7f793d8ff8ac68a557"
    monkeypatch.setitem(download.PINS["comfyui"], "sdist", older)
    download.fetch_comfyui(tmp_path / "ComfyUI")
    environment = {"COMFYUI_PATH": str(tmp_path / "ComfyUI")}
    ours = start_server("--force-fp32", environment=environment)

    workflow = text_to_image(width=32, height=32, steps=2, sampler_name="euler_ancestral")
    outcome = ours.run(workflow)
    assert "ComfyUI version: 0.24.0" in ours.log
    assert outcome.calls["gpu"]["convolution"]
    np.testing.assert_allclose(outcome.tensor("pixels"), stock(workflow).tensor("pixels"), rtol=0, atol=1e-3)
