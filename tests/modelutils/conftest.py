import itertools

import pytest
import torch
from safetensors.torch import load_file, save_file


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def save(tmp_path):
    """Writes tensors with the reference library, and returns the path."""
    numbers = itertools.count()

    def write(tensors, metadata=None):
        path = tmp_path / f"input{next(numbers)}.safetensors"
        save_file({key: torch.as_tensor(value).contiguous().clone() for key, value in tensors.items()}, path, metadata)
        return path

    return write


class Output(dict):
    """The tensors of a written file, with its `path` and the `report`."""


@pytest.fixture
def run(tmp_path):
    """Runs a tool, and reads its output back with the reference library."""
    numbers = itertools.count()

    def execute(tool, **options):
        path = tmp_path / f"output{next(numbers)}.safetensors"
        report = tool.run(path, **options)
        output = Output(load_file(path))
        output.path, output.report = path, report
        return output

    return execute
