"""Weights stay in their files, and what is evicted comes back right."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from e2e.prompts import MEBIBYTE, short_prompt, unload
from testbed.seeded import write_lora
from testbed.server import node, psnr


@pytest.fixture(scope="module")
def with_lora(models):
    write_lora(models / "checkpoints" / "sd15.safetensors", models / "loras" / "seeded.safetensors")
    lora = node("LoraLoaderModelOnly", model=["loader", 0], lora_name="seeded.safetensors", strength_model=1.0)
    return lambda: short_prompt(model=["lora", 0]) | {"lora": lora}


def test_ram_holds_no_copy_and_eviction_reads_nothing_back(server, healthy, inject, with_lora):
    assert psnr(server.run(with_lora()).tensor("pixels"), healthy) < 45
    without = server.run(short_prompt())
    np.testing.assert_array_equal(without.tensor("pixels"), healthy)
    assert without.calls["downloaded_bytes"] < MEBIBYTE

    found = inject("evict_and_find_weights", file="sd15.safetensors")
    assert found["downloaded_bytes"] == 0
    assert found["in the file"] > 130 * MEBIBYTE
    assert found["elsewhere"] < MEBIBYTE


@pytest.fixture
def own_checkpoint(models, request):
    path = models / "checkpoints" / f"{request.node.name}.safetensors"
    shutil.copyfile(models / "checkpoints" / "sd15.safetensors", path)
    yield path
    path.unlink()


def test_weight_written_on_the_gpu_survives_eviction(server, healthy, inject, own_checkpoint):
    server.run(short_prompt(own_checkpoint.name))
    inject("negate_last_layer", file=own_checkpoint.name)
    changed = server.run(short_prompt(own_checkpoint.name)).tensor("pixels")
    assert psnr(changed, healthy) < 40
    unload(server)
    np.testing.assert_array_equal(server.run(short_prompt(own_checkpoint.name)).tensor("pixels"), changed)


def test_file_overwritten_while_its_model_is_loaded(server, healthy, own_checkpoint):
    server.run(short_prompt(own_checkpoint.name))
    unload(server)
    tensors = load_file(own_checkpoint)
    own_checkpoint.write_bytes(save({name: value for name, value in tensors.items() if "cond_stage" not in name}))
    outcome = server.run(short_prompt(own_checkpoint.name))
    assert "has changed on disk" in outcome.log
    np.testing.assert_array_equal(outcome.tensor("pixels"), healthy)


@pytest.mark.parametrize("when", ["between nodes", "in the sampler"])
@pytest.mark.parametrize("emptied", [False, True])
def test_file_overwritten_during_a_prompt(server, healthy, own_checkpoint, models, scaled, when, emptied):
    other = models / "checkpoints" / scaled("checkpoints", "queries.safetensors", {"to_q.weight": 3})
    cp = node(
        "Overwrites", model=["loader", 0], path=str(own_checkpoint), source="" if emptied else str(other), when=when
    )
    outcome = server.run(short_prompt(own_checkpoint.name, model=["cp", 0]) | {"cp": cp}, check=False)
    assert f"{own_checkpoint.name} was overwritten" in outcome.error
    assert not outcome.history["outputs"]

    shutil.copyfile(models / "checkpoints" / "sd15.safetensors", own_checkpoint)
    np.testing.assert_array_equal(server.run(short_prompt(own_checkpoint.name)).tensor("pixels"), healthy)


def test_change_to_a_file_of_an_earlier_prompt_spares_this_one(server, healthy, own_checkpoint):
    server.run(short_prompt(own_checkpoint.name))
    cp = node("Overwrites", model=["loader", 0], path=str(own_checkpoint), source="", when="in the sampler")
    np.testing.assert_array_equal(server.run(short_prompt(model=["cp", 0]) | {"cp": cp}).tensor("pixels"), healthy)


def test_model_that_a_pack_keeps_is_not_used_after_its_file_has_changed(server, healthy, own_checkpoint, models):
    kept = {"kept": node("KeepsModel", name=own_checkpoint.stem)}
    server.run(short_prompt(model=["kept", 0]) | kept)
    unload(server)
    shutil.copyfile(models / "checkpoints" / "sd15.safetensors", own_checkpoint)
    outcome = server.run(short_prompt(model=["kept", 0]) | kept, check=False)
    assert "a node pack still uses what it had loaded from it" in outcome.error
    np.testing.assert_array_equal(server.run(short_prompt()).tensor("pixels"), healthy)


def test_freed_ram_goes_back_to_the_system(server, inject):
    server.run(short_prompt())
    inject("litter_the_heap")
    before = server.memory_at_rest()[1]
    server.run(short_prompt())
    assert server.memory_at_rest()[1] < before - 100


def test_cancel_during_an_upload(server, healthy, inject, with_lora):
    unload(server)
    inject("cancel_at_upload", number=60)
    outcome = server.run(with_lora(), check=False)
    assert outcome.error == "interrupted"
    assert 0 < outcome.calls["uploaded_bytes"] < 60 * MEBIBYTE
    assert inject("allocated_vram") < MEBIBYTE
    np.testing.assert_array_equal(server.run(short_prompt()).tensor("pixels"), healthy)
