"""The command around the runtime's tuning, which has tests of its own."""

import functools
import sys

import pytest
import torch

from comfyui_vulkan import launcher
from vk_runtime import calibration, tuning
from vk_runtime.backend import devices
from vk_runtime.kernels.core import tuned


@pytest.fixture
def command(open_device, monkeypatch, tmp_path, capsys):
    open_device(VKRT_VALIDATE="0", VKRT_CACHE=str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["comfyui-vulkan", "tune"])

    def run():
        with pytest.raises(SystemExit) as ending:
            launcher.main()
        return ending.value.code, *capsys.readouterr()

    return run


def test_progress_and_summary(command, monkeypatch):
    def tune(device, progress):
        for done in (1, 2, 3):
            progress(done, 3)
        tuned.remember(devices.gpu(device), {"product": {"wide": [1.0]}})
        return [tuning.Outcome("product", {"wide": [1.0]}, {"odd": "wrong"}, {"wide": [1.0], "tall": [0.5]})]

    monkeypatch.setattr(tuning, "tune", tune)
    memo = functools.partial(calibration.Memo, "test", [])
    memo().write(True)
    assert memo().read()
    status, out, progress = command()
    assert status == 0
    assert "llvmpipe" in progress
    assert "3/3" in progress
    assert "product: kept 1 of 3\n  rejected odd: wrong" in out
    assert not memo().read()  # the new tiles are self-tested at the next start


def test_no_device(command, monkeypatch):
    monkeypatch.setenv("PYTORCH_VULKAN_DEVICE", "Voodoo")
    torch.vk.reset()
    status, _, errors = command()
    assert status == 1
    assert "'Voodoo'" in errors
