"""How tensors are read and written: bounds, release, atomic replacement, and the guards on the source."""

import ast
import errno
import gc
import json
import os
import resource
import shutil
import subprocess
import sys
import threading
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from unifiedefficientloader import IncrementalSafetensorsWriter, UnifiedSafetensorsLoader

import modelutils
from modelutils import Convert, LoraApply, LoraExtract, LoraMerge, LoraResize, Merge, ModelUtilsError, Rename
from modelutils.lora import alpha

from .samples import pair

PACKAGE = Path(modelutils.__file__).parent
LAYERS = 12


def uses(tree):
    """Every module imported and every attribute named."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")[0]
        elif isinstance(node, ast.Attribute):
            yield f".{node.attr}"


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("safetensors", []),
        ("pickle", []),
        (".get_tensor", []),
        (".load_all", []),
        (".load", []),
        (".load_torch_file", []),
        (".get_output_directory", []),
        (".get_folder_paths", ["nodes/artifact_paths.py"]),
        (".async_stream", ["storage/source.py"]),
        ("unifiedefficientloader", ["storage/header.py", "storage/source.py", "storage/writer.py"]),
        ("folder_paths", ["nodes/artifact_paths.py"]),
    ],
)
def test_repository_guard(name, allowed):
    users = [path for path in sorted(PACKAGE.rglob("*.py")) if name in uses(ast.parse(path.read_text()))]
    assert [path.relative_to(PACKAGE).as_posix() for path in users] == allowed


@pytest.fixture
def watch(monkeypatch):
    """Follows every stream that UEL opens, and every tensor that it yields or is given."""
    seen = SimpleNamespace(read=Counter(), marked=Counter(), open=0, closed=set(), loaders=set(), tensors=[], most=0)
    stream, write = UnifiedSafetensorsLoader.async_stream, IncrementalSafetensorsWriter.write_batch

    def watched_stream(loader, keys, **options):
        assert loader.low_memory and options == {"batch_size": 1, "prefetch_batches": 1, "pin_memory": False}
        seen.open += 1
        seen.loaders.add(loader)
        try:
            for batch in stream(loader, keys, **options):
                seen.read[loader, batch[0][0]] += 1
                seen.tensors.append(weakref.ref(batch[0][1]))
                seen.most = max(seen.most, len(seen.alive()))
                yield batch
        finally:
            seen.open -= 1

    def watched_write(writer, batch):
        seen.tensors += [weakref.ref(tensor) for _, tensor in batch]
        write(writer, batch)

    seen.alive = lambda: {id(ref()) for ref in seen.tensors if ref() is not None}
    monkeypatch.setattr(UnifiedSafetensorsLoader, "async_stream", watched_stream)
    monkeypatch.setattr(UnifiedSafetensorsLoader, "mark_processed", lambda *key: seen.marked.update([key]))
    monkeypatch.setattr(UnifiedSafetensorsLoader, "close", lambda loader: seen.closed.add(loader))
    monkeypatch.setattr(IncrementalSafetensorsWriter, "write_batch", watched_write)
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()

    def check():
        assert seen.read and seen.marked == seen.read
        assert seen.open == 0 and seen.loaders <= seen.closed
        assert not seen.alive()
        assert set(threading.enumerate()) <= threads and psutil.Process().num_fds() <= descriptors

    seen.check = check
    gc.disable()  # release must not wait for the collector
    yield seen
    gc.enable()


@pytest.fixture
def tools(save):
    """Each with the most tensors that one of its units reads, and writes."""
    a, b = (save({f"blocks.{n}.proj.weight": torch.randn(64, 64) for n in range(LAYERS)}) for _ in range(2))
    layers = [pair(f"lora_unet_blocks_{n}_proj", (64, 64), 8, 1.0) for n in range(LAYERS)]
    lora = save({key: value for layer in layers for key, value in layer.items()})
    return {
        "merge": (Merge(a, b, mode="ties"), 2, 1),
        "lora merge": (LoraMerge([lora, lora], method="cwb"), 6, 2),
        "apply": (LoraApply(a, [lora]), 4, 1),
        "extract": (LoraExtract(a, b, rank=16), 2, 2),
        "resize": (LoraResize(lora, rank=6), 3, 3),
        "convert": (Convert(a, dtype="int8"), 1, 3),
        "rename": (Rename(a, old="blocks", new="b", regex=True), 1, 1),
    }


TOOLS = ["merge", "lora merge", "apply", "extract", "resize", "convert", "rename"]


@pytest.mark.parametrize("name", TOOLS)
def test_memory_holds_two_units_and_all_is_released(name, tools, watch, tmp_path):
    tool, reads, writes = tools[name]
    tool.run(tmp_path / "out.safetensors")
    watch.check()
    assert watch.most <= 2 * reads + 2 * writes


def test_small_units_are_read_ahead_within_the_bound(save, watch, tmp_path):
    tensors = {f"blocks.{n}.proj.weight": torch.randn(128 if n == 50 else 8, 64) for n in range(100)}
    held = []
    Merge(save(tensors), save(tensors)).run(
        tmp_path / "out.safetensors",
        progress=lambda *_: held.append(
            sum({id(t): t.nbytes for r in watch.tensors if (t := r()) is not None}.values())
        ),
    )
    watch.check()
    assert max(held) <= 2.25 * 128 * 64 * 4 + 128 * 64 * 4  # with the largest's own result


@pytest.fixture
def destination(tmp_path):
    """An old output, alone in its folder, that the test must leave so."""
    path = tmp_path / "out" / "old.safetensors"
    path.parent.mkdir()
    path.write_bytes(b"precious")
    yield path
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"precious"


def after(calls, action):
    """A progress callback that acts once, part of the way through."""
    counter = iter(range(10**6))
    return lambda done, total: next(counter) == calls and action()


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", TOOLS)
def test_an_interruption_leaves_nothing_behind(name, tools, watch, destination):
    with pytest.raises(KeyboardInterrupt) as held:
        tools[name][0].run(destination, overwrite=True, progress=after(3, interrupt))
    watch.check()
    assert held.value and len(watch.read) < LAYERS * tools[name][1] / 2


@pytest.mark.parametrize("name", TOOLS)
def test_a_full_disk_stops_the_job_at_once(name, tools, watch, destination):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(ModelUtilsError, match=r"old\.safetensors: File too large") as held:
            tools[name][0].run(destination, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    watch.check()
    assert held.value and len(watch.read) < LAYERS * tools[name][1]


def failing(*_):
    raise OSError(errno.EIO, "Input/output error")


@pytest.mark.parametrize(
    ("owner", "step"),
    [(IncrementalSafetensorsWriter, "_finalize_header"), (os, "fsync"), (os, "replace"), (alpha, "normalised")],
)
def test_a_failure_at_any_step_releases_everything(owner, step, tools, watch, destination, monkeypatch):
    monkeypatch.setattr(owner, step, failing)
    with pytest.raises(ModelUtilsError, match="Input/output error") as held:
        tools["lora merge"][0].run(destination, overwrite=True)
    watch.check()
    assert held.value


@pytest.mark.parametrize("fault", [lambda path: os.truncate(path, 2000), os.remove])
def test_an_input_that_changes_midway_is_not_read_as_zeros(fault, tools, watch, destination):
    tool = tools["merge"][0]
    with pytest.raises(ModelUtilsError, match=r"changed while|No such file"):
        tool.run(destination, overwrite=True, progress=after(2, lambda: fault(tool.b)))
    gc.collect()  # UEL ties its own errors into cycles
    watch.check()


def test_no_file_is_replaced_unasked(tools, destination, tmp_path, monkeypatch):
    tool, late = tools["merge"][0], tmp_path / "late.safetensors"
    with pytest.raises(ModelUtilsError, match="already exists"):
        tool.run(destination, progress=failing)
    with pytest.raises(ModelUtilsError, match="already exists"):
        tool.run(late, progress=after(2, lambda: late.write_text("first")))
    assert late.read_text() == "first"
    with pytest.raises(ModelUtilsError, match="one of the inputs"):
        tool.run(tool.a, overwrite=True)
    (tmp_path / "link").symlink_to(tmp_path)
    for folder in ("new/..", "new/deeper/../..", "new/../link", "link/new/.."):
        with pytest.raises(ModelUtilsError, match="one of the inputs"):
            tool.run(tmp_path / folder / tool.a.name, overwrite=True)
    with pytest.raises(ModelUtilsError, match="already exists"):
        tool.run(tmp_path / "new/.." / late.name, progress=failing)
    assert not (tmp_path / "new").exists()
    late.chmod(0o600)
    tool.run(late, overwrite=True)
    assert late.stat().st_size > 1000 and late.stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(ModelUtilsError, match="MB free"):
        tool.run(destination, overwrite=True, progress=failing)


def test_tensors_are_aligned_and_the_header_fits_whatever_its_size(save, run):
    tensors = {"odd": torch.ones(3, dtype=torch.uint8), "half": torch.ones(3).half(), "wide": torch.ones(3).double()}
    for metadata in (None, {"tags": "é" * 300_000}):
        output = run(Convert(save(tensors | {"z": torch.ones(3)}, metadata), exclude="wide"))
        data = output.path.read_bytes()
        length = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + length])
        assert all((8 + length + header[key]["data_offsets"][0]) % value.itemsize == 0 for key, value in output.items())
        assert length - len(data[8 : 8 + length].rstrip()) < 200


def test_importing_leaves_the_log_alone_and_decoding_needs_no_runtime(save, tmp_path):
    weight = {"a.weight": torch.full((2, 2), 3, dtype=torch.int8), "a.weight_scale": torch.tensor(0.5)}
    script = (
        "import logging, sys; sys.modules['vk_runtime'] = None; import modelutils;"
        "modelutils.Convert(sys.argv[1]).run(sys.argv[2]); print(*map(logging.getLevelName, (15, 30)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, save(weight), tmp_path / "out.safetensors"])
    assert printed.split() == [b"Level", b"15", b"WARNING"]
    assert load_file(tmp_path / "out.safetensors")["a.weight"].tolist() == [[1.5, 1.5]] * 2
