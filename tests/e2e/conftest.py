"""Running ComfyUI servers, with a small seeded SD 1.5 checkpoint called sd15.safetensors."""

import functools
import json
import os
from contextlib import ExitStack

import pytest
from filelock import FileLock
from safetensors.torch import load_file

from e2e import trees
from e2e.prompts import FAULT_NODES, PACK_NODES, short_prompt
from testbed.seeded import save, write_checkpoints
from testbed.server import Server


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


def _servers(tmp_path_factory, shared_folder, models):
    """Starts a `Server` that lives as long as this fixture. A start takes seconds, so share them.

    It runs under VKRT_STRICT=1 unless `environment` says otherwise.
    """
    bytecode = shared_folder / "bytecode"
    bytecode.mkdir(exist_ok=True)
    with ExitStack() as stack:

        def start(*flags, environment=None, **settings):
            data = tmp_path_factory.mktemp("data")
            (data / "python").mkdir()
            (data / "python" / "bytecode").symlink_to(bytecode)
            environment = {"VKRT_STRICT": "1", "COMFYUI_VULKAN_REPLAY": "always", **(environment or {})}
            return stack.enter_context(Server(data, *flags, models=models, environment=environment, **settings))

        yield start


start_server = pytest.fixture(_servers, scope="module", name="start_server")
start_lasting_server = pytest.fixture(_servers, scope="session", name="start_lasting_server")


@pytest.fixture(scope="session")
def stock_server(start_lasting_server):
    return start_lasting_server("--cpu", "--force-fp32", vulkan=None)


@pytest.fixture(scope="session")
def stock(stock_server):
    """Runs a workflow on stock ComfyUI, once."""
    run = functools.cache(lambda text: stock_server.run(json.loads(text)))
    return lambda workflow: run(json.dumps(workflow))


@pytest.fixture(scope="session")
def server(start_lasting_server):
    """A card of 2 GiB in fp16, with ComfyUI's pages and the nodes that inject faults."""
    nodes = [FAULT_NODES, PACK_NODES]
    limit = {"VKRT_MEMORY_LIMIT": "2G"}
    return start_lasting_server("--fp16-unet", "--fp16-vae", nodes=nodes, environment=limit, front_end=True)


@pytest.fixture(scope="session")
def changed_server(start_lasting_server, tmp_path_factory):
    """In fp32 and without a cache, on a ComfyUI with all of `trees.CHANGES`."""
    tree = trees.copy_of_comfyui(tmp_path_factory.mktemp("changed"))
    for change in trees.CHANGES:
        trees.rewrite(tree, *change)
    return start_lasting_server("--comfyui", str(tree), "--force-fp32", "--cache-none", nodes=[PACK_NODES])


@pytest.fixture(scope="session")
def scaled(models):
    """Writes the checkpoint, or its part under `prefix`, with the tensors multiplied whose names end so."""

    def write(folder, name, factors, prefix=""):
        if not (path := models / folder / name).exists():
            whole = load_file(models / "checkpoints" / "sd15.safetensors")
            part = {key.removeprefix(prefix): value for key, value in whole.items() if key.startswith(prefix)}
            for ending, factor in factors.items():
                part |= {key: value.float() * factor for key, value in part.items() if key.endswith(ending)}
            save(part, path)
        return name

    return write


@pytest.fixture(scope="session")
def healthy(server):
    """The pixels of `short_prompt()` when nothing is wrong."""
    return server.run(short_prompt()).tensor("pixels")


@pytest.fixture
def inject(server, healthy):
    """Calls a function of fault_nodes.py in the server, until the end of the test."""

    def call(name, **arguments):
        return server.post(f"/faults/{name}", arguments).json()

    yield call
    call("mend")
