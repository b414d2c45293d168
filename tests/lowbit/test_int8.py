"""ComfyUI's models in int8 arithmetic, without matrix cores, against the model that was never quantised."""

import pytest

from lowbit import int8
from models.sides import Side


@pytest.fixture(scope="module")
def comfyui():
    with Side("portable", "--bf16-unet", "--use-sage-attention") as side:
        yield lambda function, *arguments: side.submit(function, *arguments).result()


@pytest.mark.parametrize("name", ["scaled e4m3", "Q5_1"])
def test_int8_adds_little_to_a_files_own_error(comfyui, tmp_path, name):
    by_default, exact = comfyui(int8.errors, tmp_path, name)
    assert by_default <= 1.25 * exact


def test_an_int8_file_is_as_accurate_as_in_stock_comfyui(comfyui, tmp_path):
    with Side(None, "--bf16-unet") as stock:
        for name in ("int8 rows", "int8 convrot"):
            (ours := tmp_path / "ours").mkdir(exist_ok=True)
            theirs = stock.submit(int8.stock_error, tmp_path, name)
            assert comfyui(int8.errors, ours, name)[0] <= 1.1 * theirs.result()


def test_streamed_weights_with_a_lora_give_the_same_bits(comfyui, tmp_path):
    comfyui(int8.streams_with_a_lora, tmp_path, "scaled e4m3")


def test_layers_that_a_file_marks_stay_exact(comfyui, tmp_path):
    comfyui(int8.leaves_marked_layers_exact, tmp_path)


def test_comfyuis_flag_selects_int8_attention(comfyui, tmp_path):
    comfyui(int8.attends_in_int8, tmp_path)
