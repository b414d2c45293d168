"""To a node pack, and to nobody else, the GPU answers to "cuda"."""

import inspect

import pytest

from models.sides import Side
from packs import habits, library
from runtime.checks import with_torchscript


def with_the_pack(folder):
    """It is linked into custom_nodes, and imported by its real path, as packs that extend sys.path are."""
    (folder / "custom_nodes").mkdir()
    (folder / "custom_nodes" / "habits.py").symlink_to(habits.__file__)
    return Side("portable", "--base-directory", str(folder))


@pytest.fixture(scope="module")
def comfyui(tmp_path_factory):
    with with_the_pack(tmp_path_factory.mktemp("data")) as side:
        yield lambda *call: side.submit(library.without_gradients, *call).result()


@pytest.mark.parametrize(
    "habit",
    [
        *(habits.chooses_the_gpu, habits.makes_tensors, habits.draws_from_a_seed, habits.autocasts),
        *(habits.watches_memory, habits.swaps_blocks, habits.loads_files, habits.loads_with_transformers),
        *(habits.compiles, habits.scales_gradients, habits.is_not_lured),
        pytest.param(habits.uses_torchscript, marks=with_torchscript),
    ],
)
def test_a_pack(comfyui, tmp_path, habit):
    comfyui(habit, *[tmp_path] * len(inspect.signature(habit).parameters))


def test_comfyui_and_libraries_find_no_cuda(comfyui):
    comfyui(library.finds_no_cuda)


def test_the_switch(tmp_path, monkeypatch):
    monkeypatch.setenv("COMFYUI_VULKAN_CUDA_ALIAS", "off")
    with with_the_pack(tmp_path) as side:
        side.submit(habits.finds_no_cuda).result()
