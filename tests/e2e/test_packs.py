"""Beside node packs: their replacements are called, their effects happen once, and the GPU stays."""

import numpy as np
import pytest

from e2e.prompts import short_prompt
from testbed.server import node, psnr


def test_pack_cannot_take_the_gpu_away(server):
    assert server.run(short_prompt()).ran_on_gpu
    assert "The node pack pack_nodes.py replaced ComfyUI's get_torch_device" in server.log


@pytest.mark.parametrize("by", ["assignment", "mode"])
def test_replaced_attention_is_called(server, stock, healthy, scaled, by):
    expected = stock(short_prompt(scaled("checkpoints", "queries.safetensors", {"to_q.weight": 3}))).tensor("pixels")
    assert psnr(expected, healthy) < 30
    tripled = {"tripled": node("TriplesQueries", model=["loader", 0], by=by)}
    outcome = server.run(short_prompt(model=["tripled", 0]) | tripled)
    assert outcome.ran_on_gpu
    assert psnr(outcome.tensor("pixels"), expected) > 40
    assert by == "mode" or "attend_without_views (pack_nodes.py has replaced scaled_dot_product" in server.log


def test_overflow_beside_a_layer_that_a_node_holds_in_fp16(server, scaled):
    name = scaled("checkpoints", "loud.safetensors", {"input_blocks.0.0.weight": 6e4})

    def prompt(source, dtype):
        nodes = {"held": node("HoldsLayer", model=[source, 0], dtype=dtype)}
        nodes["wide"] = node("ModelComputeDtype", model=["loader", 0], dtype="fp32")
        return short_prompt(name, model=["held", 0]) | nodes

    expected = server.run(prompt("wide", "float32")).tensor("latent")
    for recomputed in ([1], []):
        outcome = server.run(prompt("loader", "float16"))
        assert outcome.ran_on_gpu
        assert list(outcome.calls["recomputed"].values()) == recomputed
        np.testing.assert_allclose(outcome.tensor("latent"), expected, atol=1e-3)


def two_passes(prefix, model):
    """The device is lost after the first picture has been saved, and the second needs the same models."""
    made = short_prompt(model=[model, 0], positive=["paid", 0])
    made["save"]["inputs"]["filename_prefix"] = prefix
    made["paid"] = node("PaidText", conditioning=["text", 0])
    made["number"] = node("PaidNumber", conditioning=["text", 0])
    made["merged"] = node("ModelMergeSimple", model1=["loader", 0], model2=["loader", 0], ratio=["number", 0])
    made["loses"] = node("LosesDevice", samples=["start", 0], after=["decode", 0])
    made["second"] = node("KSampler", **made["sampler"]["inputs"] | {"latent_image": ["loses", 0]})
    made["result"] = node("SaveLatent", samples=["second", 0], filename_prefix="second")
    return made


def check_recovery_repeats_nothing(server):
    server.post("/pack/runs")
    outcome = server.run(two_passes("once", "merged"))
    assert outcome.calls["recomputed"] == {"node LosesDevice #loses": 1}
    assert server.post("/pack/runs").json() == {"PaidText": 1, "PaidNumber": 1, "LosesDevice": 2}
    assert len(list(server.data.glob("output/once*"))) == 1
    assert outcome.picture().std() > 0.1
    np.testing.assert_array_equal(outcome.tensor("result"), outcome.tensor("latent"))


def test_recovery_repeats_no_finished_node(server):
    check_recovery_repeats_nothing(server)


@pytest.mark.slow
def test_recovery_repeats_no_finished_node_without_a_cache(changed_server):
    check_recovery_repeats_nothing(changed_server)


def test_recovery_gives_up_rather_than_save_twice(server, healthy):
    server.post("/pack/runs")
    saves = {"saves": node("SavesModel", model=["loader", 0], conditioning=["text", 0])}
    outcome = server.run(two_passes("twice", "saves") | saves, check=False)
    assert "The GPU was lost, and with that the result of SavesModel #saves" in outcome.error
    assert server.post("/pack/runs").json()["SavesModel"] == 1
    np.testing.assert_array_equal(server.run(short_prompt()).tensor("pixels"), healthy)
