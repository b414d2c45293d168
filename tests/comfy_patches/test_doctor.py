"""`python -m comfyui_vulkan` names each cause and its remedy."""

import dataclasses
import json
import os
import re
import subprocess
import sys

import pytest
import torch

import vk_runtime
from comfyui_vulkan import doctor, selection
from comfyui_vulkan.trials import KINDS

NO_LOADER = """
import runpy, sys
class Absent:
    def find_spec(self, name, *_):
        if name == "vulkan": raise OSError("Cannot find Vulkan SDK version")
sys.meta_path.insert(0, Absent())
runpy.run_module("comfyui_vulkan", run_name="__main__")
"""
OLD_SHADERC = """
import runpy
from vk_runtime.driver import compiler
translate = compiler.Compiler._translate
compiler.Compiler._translate = lambda self, text: translate(self, text.replace(b"#extension GL_", b"#extension NO_"))
runpy.run_module("comfyui_vulkan", run_name="__main__")
"""


def consult(*arguments, **environment):
    command = [sys.executable, *(arguments or ["-m", "comfyui_vulkan"])]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stderr, json.loads(result.stdout)


def test_working_device():
    status, summary, report = consult("-m", "comfyui_vulkan", "force")
    assert status == 0
    for line in ("device: vk:0 llvmpipe", "tier: matrix", "precisions: fp32", "from the driver's live budget"):
        assert line in summary
    for kind in KINDS:
        assert f"self-test, {kind}: passed" in summary
        assert KINDS[kind].int8 or report["devices"][0]["self_tests"][kind]["gpu_seconds"] > 0
    assert re.search(r"engine for fp16: fp16 matrix cores, [\d.e-]+ TFLOP/s", summary)
    assert re.fullmatch(r"int8 matrix cores, [\d.e-]+ TOP/s", list(report["devices"][0]["engines"].values())[-1])
    assert "software driver" in report["problem"]


@pytest.mark.parametrize(
    ("arguments", "environment", "remedy"),
    [
        (["-c", NO_LOADER], {}, "loader was not found"),
        ([], {"VK_DRIVER_FILES": "/nonexistent"}, "driver"),
        ([], {"PYTORCH_VULKAN_DEVICE": "Voodoo"}, ": llvmpipe"),
        (["-c", OLD_SHADERC], {}, "shaderc is too old"),
    ],
    ids=["no loader", "no driver", "unknown device", "old shaderc"],
)
def test_no_device(arguments, environment, remedy):
    status, summary, report = consult(*arguments, **environment)
    assert (status, report["devices"]) == (1, [])
    assert "device: none" in summary
    assert remedy in report["problem"]
    assert report["problem"] in summary


def test_missing_shaderc_without_naming_the_user(tmp_path):
    home = tmp_path / "ada"
    library = f"{home}/lib/ada/libshaderc.so"
    status, summary, report = consult(VKRT_SHADERC=library, HOME=str(home), LOGNAME="ada")
    assert status == 1
    assert library in summary
    assert "Install shaderc" in report["problem"]
    assert "~/lib/USER/libshaderc.so" in report["problem"]


@pytest.fixture
def software_only(open_device, monkeypatch, tmp_path):
    """Returns a function that says why `auto` is on the CPU, on a machine whose /dev/dri is `tmp_path`."""
    open_device(VKRT_VALIDATE="0")
    monkeypatch.setattr(selection, "RENDER_NODES", tmp_path)
    monkeypatch.setattr(selection, "CONTAINER_MARKS", [tmp_path / "container"])
    return lambda: doctor.report(selection.select("auto"))["problem"]


def test_no_gpu_driver(software_only):
    assert "Install your card's Vulkan driver" in software_only()


def test_container_without_a_gpu(software_only, tmp_path):
    (tmp_path / "container").touch()
    assert "--device /dev/dri" in software_only()


def test_no_permission(software_only, tmp_path, monkeypatch):
    (tmp_path / "renderD128").touch()
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may open anything
    assert f"--group-add {os.getgid()}" in software_only()


def test_gpu_that_lacks_a_feature(software_only, monkeypatch):
    software = torch.vk.get_device_properties()
    old = dataclasses.replace(software, name="Old card", kind="discrete", missing=("bufferDeviceAddress",))
    monkeypatch.setattr(vk_runtime, "adapters", lambda: [old, software])
    assert "Old card lacks bufferDeviceAddress" in software_only()


def test_the_summary_says_which_driver_would_be_faster(open_device):
    def summary(**reports):
        return "\n".join(selection.Gpu(0, open_device(reports=reports, VKRT_VALIDATE="0"), {}).summary())

    assert "would be faster" not in summary()
    assert "would be faster: Mesa 26.1" in summary(faster_driver="Mesa 26.1")
