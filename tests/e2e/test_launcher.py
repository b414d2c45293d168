"""The command itself: folders, a machine without a GPU, and other versions of ComfyUI."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from e2e.prompts import short_prompt
from testbed.server import text_to_image

COMFYUI = Path(os.environ["COMFYUI_PATH"])


def launch(*flags, **environment):
    command = [sys.executable, "-m", "comfyui_vulkan.launcher", *flags]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


@pytest.fixture
def checkout(tmp_path):
    """A writable copy of ComfyUI."""
    unneeded = shutil.ignore_patterns("__pycache__", "blueprints", "tests*", "comfy_api_nodes")
    return shutil.copytree(COMFYUI, tmp_path / "ComfyUI", ignore=unneeded, copy_function=shutil.copyfile)


def test_no_gpu_and_a_data_folder(start_server, checkout):
    before = set(checkout.rglob("*"))
    environment = {"VK_DRIVER_FILES": "/nonexistent", "PYTHONDONTWRITEBYTECODE": ""}
    server = start_server("--comfyui", str(checkout), vulkan="auto", environment=environment)
    assert server.run(short_prompt()).picture().std() > 0.1
    assert "[comfyui-vulkan] running on the CPU: " in server.log
    assert "driver" in server.get("/vulkan/status")["report"]["problem"]
    assert any(name.startswith("ModelUtils") for name in server.get("/object_info"))

    assert set(checkout.rglob("*")) == before
    for path in ("user/comfyui.db", "output/picture_00001_.png", "models/loras", "models/diffusion_models", "input"):
        assert (server.data / path).exists()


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
