"""Running ComfyUI servers, with a small seeded SD 1.5 checkpoint called sd15.safetensors."""

import os
from contextlib import ExitStack

import pytest
from filelock import FileLock

from benchmarks.accuracy import write_checkpoints
from benchmarks.server import Server


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One folder for all the processes of a test run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def models(shared_folder):
    """The models folder of every server. Tests may add files under names of their own."""
    folder = shared_folder / "models"
    with FileLock(shared_folder / "models.lock"):
        if not (folder / "checkpoints" / "sd15.safetensors").exists():
            write_checkpoints(folder, "sd15", tiny=True)
    return folder


@pytest.fixture(scope="module")
def start_server(tmp_path_factory, shared_folder, models):
    """Starts a `Server` that lives until the end of the test file. A start takes seconds, so share them.

    It runs under VKRT_STRICT=1 unless `environment` says otherwise. `nodes` are files for its custom_nodes.
    """
    bytecode = shared_folder / "bytecode"
    bytecode.mkdir(exist_ok=True)
    with ExitStack() as stack:

        def start(*flags, environment=None, nodes=(), **settings):
            data = tmp_path_factory.mktemp("data")
            (data / "python").mkdir()
            (data / "python" / "bytecode").symlink_to(bytecode)
            (data / "custom_nodes").mkdir()
            for path in nodes:
                (data / "custom_nodes" / path.name).symlink_to(path)
            environment = {"VKRT_STRICT": "1", **(environment or {})}
            return stack.enter_context(Server(data, *flags, models=models, environment=environment, **settings))

        yield start
