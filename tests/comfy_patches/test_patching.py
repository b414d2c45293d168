"""The patch mechanism, on stand-ins for ComfyUI's modules."""

import functools
import importlib.util
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from comfyui_vulkan import fingerprints, patching
from comfyui_vulkan.patches import PATCHES
from comfyui_vulkan.patching import Editor, Misfit, Patch, Patcher
from comfyui_vulkan.session import Session


@pytest.fixture
def session():
    session = Session("auto", Path("nowhere"))
    session.selection = SimpleNamespace(gpus=["a card"])
    return session


def wrapped(session, original, replacement):
    module, edit = SimpleNamespace(function=original), Editor(session, "test")
    edit.wrap(module, "function")(replacement)
    assert module.function is original
    edit.commit()
    return module.function


def test_unknown_arguments_and_new_defaults_reach_the_original(session):
    function = wrapped(
        session,
        lambda value, factor=3, offset=0, *, sign=1: sign * (value * factor + offset),
        lambda original, value, factor=2: original(value + 1, factor),
    )
    assert function(1) == 6
    assert function(1, 10, 5) == 25
    assert function(factor=10, value=1, offset=5, sign=-1) == -25


@pytest.mark.parametrize(
    "replacement",
    [
        lambda original, amount, *args, **kwargs: 0,
        lambda original, factor, value: 0,
        lambda original, value, factor, offset: 0,
    ],
)
def test_parameters_that_are_read_must_be_there(session, replacement):
    with pytest.raises(Misfit, match=r"takes \(value, factor\)"):
        wrapped(session, lambda value, factor=2: 0, replacement)


@pytest.fixture
def patches(monkeypatch):
    def misfit(module, edit):
        edit.set(module, limit=5)
        edit.set(module.renamed, limit=0)

    def partly(module, edit):
        edit.set(module, limit=5)
        with edit.optional():
            edit.set(module, other=5)
            edit.set(module, renamed=0)

    monkeypatch.setitem(sys.modules, "comfyui_vulkan.patches.test", SimpleNamespace(misfit=misfit, partly=partly))
    return SimpleNamespace(limit=1, other=1)


@pytest.mark.parametrize(("name", "limit"), [("test:misfit", 1), ("test:partly", 5)])
def test_what_does_not_fit_changes_nothing(session, patches, name, limit):
    Patcher([], session).apply(Patch(name, "module"), patches)
    assert (patches.limit, patches.other) == (limit, 1)
    assert "renamed" in session.aside[name]
    assert session.selection.gpus


def test_required_misfit_undoes_the_other_required_patches_and_leaves_the_cpu(session, patches):
    patcher = Patcher([], session)
    patcher.apply(Patch("test:partly", "module", required=True), patches)
    patcher.apply(Patch("test:misfit", "module", required=True), patches)
    assert patches.limit == 1
    assert not session.selection.gpus
    assert "test:misfit does not fit this ComfyUI" in session.selection.why_cpu


def test_required_misfit_stops_a_forced_start():
    with pytest.raises(SystemExit, match=r"it has no module comfy\.gone"):
        patching.install([Patch("test:misfit", "comfy.gone", required=True)], Session("force", Path("nowhere")))


def test_every_listed_fingerprint_belongs_to_a_patch():
    rows = [line.split() for line in fingerprints.LIST.read_text().splitlines() if not line.startswith("#")]
    assert {row[0] for row in rows} <= {patch.name for patch in PATCHES}


SOURCE = '''
import torch.nn.functional as F
GAIN = 2

class Context:
    def __enter__(self): return 1
    def __exit__(self, *_): pass

def helper(x):
    with Context() as one:
        return F.gelu(x) * GAIN * one

class Layer:
    def forward(self, x):
        """Says something."""
        return self.inner(x)

    def inner(self, x):
        return helper(x)
'''


@pytest.fixture
def restated(session, tmp_path, monkeypatch):
    """Imports a text as a module of ComfyUI, with a patch that was written for SOURCE."""
    numbers, known = itertools.count(), set()
    monkeypatch.setattr(fingerprints, "known", lambda _: frozenset(known))

    def load(text):
        (path := tmp_path / f"{next(numbers)}.py").write_text(text)
        spec = importlib.util.spec_from_file_location("comfy.example", path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        edit = Editor(session, "test")
        edit.restate(module.Layer, "forward")(lambda original, self, x: "ours")
        edit.commit()
        return module

    first = load(SOURCE)
    assert not runs_ours(first.Layer())
    known.update(*(guard.survey.unknown for guard in session.guards))
    session.aside.clear()
    return load


def runs_ours(layer):
    return isinstance(layer.forward(torch.ones(1)), str)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("Says something.", "Says more.", None),
        ("def helper(x):", "def helper(\n    x: int,  # a comment\n) -> int:", None),
        ("self.inner(x)", "self.inner(3 * x)", "Layer.forward"),
        ("def forward(self, x)", "def forward(self, x, residual=None)", "Layer.forward"),
        ("return helper(x)", "return -helper(x)", "Layer.inner"),
        ("F.gelu", "F.silu", "helper"),
        ("GAIN = 2", "GAIN = 3", "helper"),
        ("return 1", "return 2", "Context.__enter__"),
    ],
)
def test_restating_patch_stands_aside_for_changed_code(session, restated, old, new, changed):
    module = restated(SOURCE.replace(old, new))
    assert runs_ours(module.Layer()) == (changed is None)
    assert session.aside.get("test") == (changed and f"comfy.example.{changed} has changed")


def test_restating_patch_stands_aside_for_as_long_as_a_callee_is_replaced(session, restated):
    module, gelu = restated(SOURCE), torch.nn.functional.gelu
    for owner, name, value in [
        (module, "helper", functools.wraps(module.helper)(lambda x: x)),
        (module, "GAIN", 5),
        (module, "F", SimpleNamespace(gelu=torch.relu)),
        (module.helper, "__code__", (lambda x: x).__code__),
        (module.Layer, "inner", lambda self, x: x),
        (torch.nn.functional, "gelu", torch.relu),
        (torch.nn.functional, "gelu", functools.partial(gelu, approximate="tanh")),
        (torch.nn.functional, "gelu", functools.wraps(gelu)(lambda x: x)),
    ]:
        assert runs_ours(module.Layer())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, value)
            assert not runs_ours(module.Layer()), (name, value)
    assert "has replaced helper" in session.aside["test"]

    assert not runs_ours(type("Derived", (module.Layer,), {"inner": lambda self, x: x})())
    (layer := module.Layer()).inner = torch.relu
    assert not runs_ours(layer)


def test_fingerprints_are_the_same_in_every_python(restated):
    """The pinned ComfyUI's are checked too, but only in the Python that runs the tests."""
    survey = fingerprints.Survey(frozenset(), [restated(SOURCE).helper], None)
    assert survey.unknown[-1] == ("comfy.example.helper", "64581ab9bcefa322")
