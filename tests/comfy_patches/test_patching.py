"""The patch mechanism, on stand-ins for ComfyUI's modules."""

import logging
from pathlib import Path
from types import SimpleNamespace

import pytest

from comfyui_vulkan import patching
from comfyui_vulkan.patching import Editor, Misfit, Patch
from comfyui_vulkan.session import Session

SESSION = Session("off", Path("nowhere"))


@pytest.fixture
def module():
    return SimpleNamespace(limit=1, scale=lambda value, factor=2: value * factor)


def test_changes_take_effect_together(module):
    edit = Editor(SESSION)
    edit.set(module, limit=5)

    @edit.wrap(module)
    def scale(original, value, factor=2):
        return original(value, factor) + 1

    assert (module.limit, module.scale(3)) == (1, 6)
    edit.commit()
    assert (module.limit, module.scale(3, factor=3)) == (5, 10)


@pytest.mark.parametrize(
    ("replacement", "fits"),
    [
        (lambda original, value, *args, **kwargs: 0, True),
        (lambda original, amount, *args, **kwargs: 0, False),
        (lambda original, value: 0, False),
        (lambda original, factor, value: 0, False),
        (lambda original, value, factor, offset: 0, False),
    ],
)
def test_parameters_are_checked(module, replacement, fits):
    register = Editor(SESSION).wrap(module, "scale")
    if fits:
        register(replacement)
    else:
        with pytest.raises(Misfit, match=r"scale takes \(value, factor\)"):
            register(replacement)


@pytest.fixture
def half_fitting(monkeypatch):
    def change(module, edit):
        edit.set(module, limit=5)
        edit.set(module, renamed=0)

    monkeypatch.setattr("comfyui_vulkan.patches.startup.change", change, raising=False)
    return "startup:change"


def test_optional_misfit_changes_nothing(module, half_fitting, caplog):
    with caplog.at_level(logging.WARNING):
        patching.apply(Patch(half_fitting, "module", required=False, on_cpu=True), module, SESSION)
    assert module.limit == 1
    assert "[comfyui-vulkan] Skipped: the optional patch startup:change" in caplog.text


def test_required_misfit_stops_start_up(module, half_fitting):
    with pytest.raises(SystemExit, match=r"patch startup:change .* has no renamed. The tested version is 0\.30\.0"):
        patching.apply(Patch(half_fitting, "module", on_cpu=True), module, SESSION)


def test_missing_module_stops_start_up():
    with pytest.raises(SystemExit, match=r"it has no module comfy\.gone"):
        patching.install([Patch("startup:change", "comfy.gone")], SESSION)
