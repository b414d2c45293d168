"""The nodes, in a stock ComfyUI server."""

import json
import os
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from testbed.server import Server, node

from . import stock
from .samples import change, close, pair

PACK = Path(str(files("modelutils") / "nodes"))
LAYER, KEY = "lora_unet_single_blocks_0_linear2", "model.diffusion_model.single_blocks.0.linear2.weight"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Installed as the manual says. `loras` is a link to another disk, and so is the model."""
    data, disk = tmp_path_factory.mktemp("comfyui"), tmp_path_factory.mktemp("disk")
    shutil.copytree(PACK, data / "custom_nodes" / "modelutils")
    for name in ("unet", "diffusion_models", "checkpoints", "embeddings"):
        (data / "models" / name).mkdir(parents=True)
    (disk / "loras").mkdir()
    (data / "models" / "loras").symlink_to(disk / "loras")
    (disk / "loras" / "exit").symlink_to(disk)
    with Server(data, "--cpu", "--cache-lru", "20", vulkan=None) as server:
        torch.manual_seed(0)
        save_file(stock.model("Flux").checkpoint, disk / "flux.safetensors")
        (data / "models" / "unet" / "flux.safetensors").symlink_to(disk / "flux.safetensors")
        for name in ("one", "two"):
            save_file(pair(LAYER, (128, 640), alpha=1.0), disk / "loras" / f"{name}.safetensors")
        server.models = data / "models"
        yield server


def merge(name, **inputs):
    return {"merge": node("ModelUtilsLoraMerge", lora_1="one.safetensors", output_name=name, **inputs)}


def failure(server, workflow):
    return server.run(workflow, check=False).error


def headline(server, workflow):
    [output] = server.run(workflow).history["outputs"].values()
    return output["text"][0].split()[0]


def test_output_names_feed_loaders_and_other_nodes(server):
    workflow = merge(" new\\both.safetensors.SAFETENSORS ", lora_3="two.safetensors", strength_3=-2) | {
        "bake": node(
            "ModelUtilsLoraApplyDiffusionModel", base="flux.safetensors", lora_1=["merge", 0], output_name="baked"
        ),
        "unet": node("UNETLoader", unet_name=["bake", 0], weight_dtype="default"),
        "lora": node("LoraLoaderModelOnly", model=["unet", 0], lora_name=["merge", 0], strength_model=0.5),
        "save": node("ModelSave", model=["lora", 0], filename_prefix="result"),
        "name": node("PreviewAny", source=["merge", 0]),
    }
    outcome = server.run(workflow)
    assert outcome.history["outputs"]["name"]["text"] == ["new/both.safetensors"]
    assert "Wrote new/both.safetensors" in outcome.history["outputs"]["merge"]["text"][0]
    assert "not loaded" not in outcome.log.lower()
    assert (server.models / "diffusion_models" / "baked.safetensors").exists()  # not in `unet`, which is listed first
    [saved] = (server.data / "output").iterdir()
    one, two = (change(load_file(server.models / "loras" / f"{name}.safetensors"), LAYER) for name in ("one", "two"))
    close(load_file(saved)[KEY], stock.model("Flux").checkpoint[KEY] + 1.5 * (one - 2 * two))


def test_a_file_is_replaced_only_on_request_and_rebuilt_when_deleted(server):
    path = server.models / "loras" / "again.safetensors"
    server.run(merge("again"))
    written = path.read_bytes()
    server.run(merge("again"))  # unchanged, so it does not run
    path.unlink()
    server.run(merge("again"))
    assert 'exists; choose another name, or replace it with "overwrite"' in failure(
        server, merge("again", strength_1=2)
    )
    assert path.read_bytes() == written
    server.run(merge("again", strength_1=2, overwrite=True))
    assert path.read_bytes() != written


def test_the_file_follows_a_strength_that_comes_by_a_link_whatever_is_cached(server):
    one = change(load_file(server.models / "loras" / "one.safetensors"), LAYER)
    for strength in (1.0, 2.0, 1.0, 1.0, 2.0):
        server.run(
            merge("linked", strength_1=["number", 0], overwrite=True)
            | {"number": node("PrimitiveFloat", value=strength)}
        )
        close(change(load_file(server.models / "loras" / "linked.safetensors"), LAYER), strength * one)


def test_an_output_is_reused_only_while_its_inputs_stay_the_same(server):
    source = server.models / "loras" / "changing.safetensors"
    save_file(pair(LAYER, (128, 640)), source)
    workflow = merge("reused", lora_2="changing.safetensors")
    assert headline(server, workflow) == "Wrote"
    assert headline(server, {"another": workflow["merge"]}) == "Reused"
    save_file(pair(LAYER, (128, 640), rank=3), source)
    assert "already exists" in failure(server, workflow)


def test_gguf_files_and_diffusers_folders_are_offered(server):
    folder = server.models / "diffusers" / "pipe"
    (folder / "transformer").mkdir(parents=True)
    (folder / "model_index.json").write_text('{"transformer": ["diffusers", "Model"]}')
    save_file({"blocks.0.proj.weight": torch.randn(16, 32)}, folder / "transformer" / "model.safetensors")
    inputs = {"file": "[diffusers] pipe/model_index.json", "dtype": "Q8_0", "output_name": "small"}
    server.run({"convert": node("ModelUtilsConvertCheckpoint", **inputs)})
    outcome = server.run({"look": node("ModelUtilsInspectDiffusionModel", file="small.gguf")})
    assert "blocks.0.proj.weight  Q8_0  [16, 32]" in outcome.history["outputs"]["look"]["text"][0]


def test_widgets_keep_the_places_that_saved_workflows_have_their_values_in(server):
    nodes = server.get("/object_info")
    for name, order in json.loads(Path(__file__).with_name("widgets_of_version_1.json").read_text()).items():
        assert list(widgets(nodes[name]))[: len(order.split())] == order.split()


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..\\escaped", "C:\\escaped", "exit/escaped", "{}"])
def test_names_cannot_leave_their_folder(name, server):
    disk = (server.models / "loras").resolve().parent
    assert "outside the loras folder" in server.run(merge(name.format(disk / "escaped")), check=False).error
    assert not [*disk.glob("escaped*"), *server.models.glob("escaped*")]


@pytest.mark.parametrize("name", ["", " .safetensors", "folder/"])
def test_a_name_is_needed(name, server):
    assert "not a file name" in server.run(merge(name), check=False).error


def test_a_name_that_a_loader_would_find_elsewhere_is_refused(server):
    workflow = {"convert": node("ModelUtilsConvertDiffusionModel", file="flux.safetensors", output_name="flux")}
    assert "exists in another" in server.run(workflow, check=False).error


def test_cancel_keeps_the_old_file(server):
    folder = server.models / "embeddings"
    save_file({str(number): torch.ones(4, 4) for number in range(20_000)}, folder / "long.safetensors")
    (folder / "old.safetensors").write_text("precious")
    inputs = {"a": "long.safetensors", "b": "long.safetensors", "output_name": "old", "overwrite": True}
    prompt = server.queue({"merge": node("ModelUtilsMergeEmbedding", **inputs)})
    server.wait_for(lambda: list(folder.glob(".*.partial")))
    server.post("/interrupt")
    assert server.outcome(prompt).error == "interrupted"
    assert sorted(os.listdir(folder)) == ["long.safetensors", "old.safetensors"]
    assert (folder / "old.safetensors").read_text() == "precious"


def widgets(info):
    """Name and settings of each input that the front end shows as a widget, in its order."""
    specs = [
        (name, *info["input"][group][name])
        for group, names in info["input_order"].items()
        if group != "hidden"
        for name in names
    ]
    kinds = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
    return {name: (rest[0] if rest else {}) for name, kind, *rest in specs if isinstance(kind, list) or kind in kinds}


def test_every_node_has_tooltips_and_accepts_its_own_defaults(server):
    nodes = {name: info for name, info in server.get("/object_info").items() if name.startswith("ModelUtils")}
    for name, info in nodes.items():
        assert info["description"] and all(settings["tooltip"] for settings in widgets(info).values()), name
        assert "--" not in json.dumps(info["input"]), name
        assert info["output"] == (
            ["STRING"] if name.startswith(("ModelUtilsInspect", "ModelUtilsCompare")) else ["*", "STRING"]
        )
    files = {
        "lora_1": "one.safetensors",
        "lora": "one.safetensors",
        "a": "flux.safetensors",
        "b": "[loras] one.safetensors",
    }
    for name in ("ModelUtilsLoraMerge", "ModelUtilsLoraResize", "ModelUtilsCompareDiffusionModel"):
        defaults = {key: settings.get("default", "none") for key, settings in widgets(nodes[name]).items()}
        outcome = server.run({"node": node(name, **{key: files.get(key, value) for key, value in defaults.items()})})
        assert outcome.history["outputs"]["node"]["text"][0].startswith(("Wrote", "# flux"))


@pytest.mark.parametrize("name", ["Extract a LoRA", "Merge and resize LoRAs", "Merge checkpoints for a small card"])
def test_example_workflows_fit_the_nodes(name, server):
    assert name in server.get("/workflow_templates")["modelutils"]
    workflow = json.loads((PACK / "example_workflows" / f"{name}.json").read_text())
    ours = [entry for entry in workflow["nodes"] if entry["type"].startswith("ModelUtils")]
    assert ours and {"MarkdownNote", "SaveImage"} <= {entry["type"] for entry in workflow["nodes"]}
    assert server.request("GET", f"/api/workflow_templates/modelutils/{name}.jpg").content.startswith(b"\xff\xd8")
    for entry in ours:
        settings = widgets(server.get(f"/object_info/{entry['type']}")[entry["type"]])
        for (key, spec), value in zip(settings.items(), entry["widgets_values"], strict=True):
            if "default" in spec:
                assert value in spec.get("options", [value]), key
                assert isinstance(value, str | bool) == isinstance(spec["default"], str | bool), key
