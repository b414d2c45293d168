"""Which changes to a mapped file count."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from comfyui_vulkan import mapped_files

OTHER = save({"weight": torch.zeros(5000)})


@pytest.fixture
def path(tmp_path):
    save_file({"weight": torch.ones(5000)}, path := tmp_path / "model.safetensors")
    os.utime(path, (1, 1))
    return path


def load(path):
    weight = load_file(path)["weight"]
    mapped_files.mark_as_mapped(str(path), [weight])
    return weight


def has_changed(path):
    return any(file.path == str(path) for file in mapped_files.changed())


def keep_the_time(path):
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:  # the file system's clock is coarse
        path.write_bytes(OTHER)
        os.utime(path, (1, 1))


def move_another_over_it(path):
    (other := path.with_name("other")).write_bytes(OTHER)
    other.replace(path)


@pytest.mark.parametrize(
    ("act", "changes"),
    [
        (lambda path: path.write_bytes(OTHER), True),
        (lambda path: path.rename(path.with_name("renamed")).write_bytes(OTHER), True),
        (keep_the_time, True),
        (lambda path: path.rename(path.with_name("renamed")), False),
        (lambda path: path.with_name("link").hardlink_to(path), False),
        (lambda path: path.unlink(), False),
        (move_another_over_it, False),
    ],
)
def test_file_has_changed_if_its_tensors_have(path, act, changes):
    weight = load(path)
    act(path)
    assert has_changed(path) == changes == (not weight.all())


def test_file_is_watched_until_the_end_of_the_node_that_dropped_it(path):
    weight = load(path)
    with mapped_files.holding():
        path.write_bytes(OTHER)
        del weight
        assert has_changed(path)
    assert not has_changed(path)


def test_bus_error_in_another_mapping_still_ends_the_process(path):
    program = (
        "import mmap, sys; from comfyui_vulkan import bus_errors; net = bus_errors.Net(lambda address: None);"
        "file = open(sys.argv[1], 'r+b'); mapping = mmap.mmap(file.fileno(), 0); file.truncate(0); mapping[0]"
    )
    assert subprocess.run([sys.executable, "-c", program, path], cwd=path.parent, timeout=60).returncode == -7
