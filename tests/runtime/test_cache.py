"""The caches of SPIR-V and pipelines save work, and nothing that happens to them does harm."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from conftest import fresh_device
from vk_runtime.driver import cache
from vk_runtime.driver.compiler import Compiler


@pytest.fixture
def translations(monkeypatch):
    """The kernels that shaderc has been given."""
    texts, translate = [], Compiler._translate

    def noting(self, text):
        texts.extend([text] * (b"push_constant" in text))
        return translate(self, text)

    monkeypatch.setattr(Compiler, "_translate", noting)
    return texts


def compute(folder):
    with fresh_device(VKRT_CACHE=str(folder)):
        x = torch.arange(8.0).to("vk")
        assert (x + x).tolist() == list(range(0, 16, 2))
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_second_start_compiles_nothing(tmp_path, translations):
    assert [path.parent.name for path in compute(tmp_path)] == ["pipelines", "spirv"]
    compute(tmp_path)
    assert len(translations) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["emptied", "cut", "flipped"],
)
def test_damaged_entries_are_rebuilt(tmp_path, translations, damage):
    for path in compute(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    compute(tmp_path)
    compute(tmp_path)
    assert len(translations) == 2


def test_another_drivers_pipelines_are_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("VKRT_CACHE", str(tmp_path))
    with fresh_device(reports={"cache_key": "another"}):
        torch.ones(8, device="vk").cpu()
    theirs = cache.read("pipelines/another")
    (ours,) = (path for path in compute(tmp_path) if path.parent.name == "pipelines" and path.name != "another")
    assert cache.read("pipelines/another") == theirs
    # Even under our name, the header tells the driver that they are not its own.
    cache.write(f"pipelines/{ours.name}", struct.pack("<4I16s", 32, 1, 0x1234, 0x5678, bytes(16)) + bytes(500))
    compute(tmp_path)


def test_a_folder_that_cannot_be_written(tmp_path):
    """Files where folders should be, since permissions do not stop root."""
    blocked = [tmp_path / "pipelines", tmp_path / "spirv"]
    for path in blocked:
        path.touch()
    assert compute(tmp_path) == blocked


def write_often(byte):
    for _ in range(200):
        cache.write("entry", bytes([byte]) * 50_000)


def test_writers_share_an_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("VKRT_CACHE", str(tmp_path))
    cache.write("entry", b"\1" * 50_000)
    whole = [b"\1" * 50_000, b"\2" * 50_000] + [None] * (os.name == "nt")  # Windows denies a file being replaced
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write_often, byte) for byte in (1, 2)]
        while not all(writer.done() for writer in writers):
            assert cache.read("entry") in whole
    assert [writer.exception() for writer in writers] == [None, None]
    assert [path.name for path in tmp_path.iterdir()] == ["entry"]
