"""Faults injected into a running server. The prompt survives, and its picture is right."""

import sys

import numpy as np
import pytest
import torch

from e2e import bad_driver
from e2e.prompts import MEBIBYTE, held_vram, short_prompt, unload
from testbed.server import node, psnr


def test_miscompiled_kernels_are_found_at_start_up(start_server, healthy):
    python = [sys.executable, bad_driver.__file__]
    with start_server("--fp16-unet", "--fp16-vae", python=python, environment={"VKRT_STRICT": "0"}) as server:
        outcome = server.run(short_prompt())
        assert psnr(outcome.tensor("pixels"), healthy) > 40
    assert "self-test, fp16 matrix cores: FAILED, unused" in server.log
    assert "engine for fp16: fp32 FMA" in server.log
    for kind in ("linear", "convolution"):
        assert outcome.calls["gpu"][kind]
    assert "self-test, norm: FAILED, runs on the CPU" in server.log
    assert "norm" not in outcome.calls["gpu"]
    assert any("switched off" in reason for reason in outcome.calls["cpu"])


def test_sampling_that_overflows_is_computed_again(server, healthy, scaled):
    name = scaled("diffusion_models", "loud.safetensors", {"input_blocks.0.0.weight": 6e4}, "model.diffusion_model.")
    loud = {"unet": node("UNETLoader", unet_name=name, weight_dtype="default")}
    widened = {"wide": node("ModelComputeDtype", model=["unet", 0], dtype="fp32")}
    expected = server.run(short_prompt(model=["wide", 0], steps=2, sampler_name="euler_ancestral") | loud | widened)
    assert expected.calls["recomputed"] == {}

    outcome = server.run(short_prompt(model=["unet", 0], steps=2, sampler_name="euler_ancestral") | loud)
    assert outcome.calls["recomputed"] == {"diffusion model BaseModel (loud.safetensors)": 1}
    np.testing.assert_allclose(outcome.tensor("latent"), expected.tensor("latent"), atol=1e-3)
    assert server.run(short_prompt(model=["unet", 0]) | loud).calls["recomputed"] == {}


@pytest.mark.slow
def test_control_net_that_overflows_is_computed_again(server, healthy):
    links = {"control_net": ["control", 0], "conditioning": ["text", 0], "image": ["hint", 0]}
    outcome = server.run(
        short_prompt(model=["own", 0], positive=["apply", 0])
        | {
            "own": node("ModelComputeDtype", model=["loader", 0], dtype="fp32"),
            "control": node("LoudControlNet", model=["loader", 0]),
            "hint": node("EmptyImage", width=32, height=32, batch_size=1, color=0xFFFFFF),
            "apply": node("ControlNetApply", strength=1.0, **links),
        }
    )
    assert list(outcome.calls["recomputed"].values()) == [1]
    assert outcome.picture().std() > 0.1


@pytest.mark.parametrize("decoder", ["VAEDecode", "VAEDecodeTiled"])
def test_vae_that_overflows_is_computed_again(server, healthy, scaled, decoder):
    # The picture hardly changes: the seeded latent already dwarfs what the blocks add, and the last norm rescales.
    name = scaled("vae", f"{decoder}.safetensors", {"decoder.conv_in.weight": 4096}, "first_stage_model.")
    tiles = {"tile_size": 64, "overlap": 0, "temporal_size": 8, "temporal_overlap": 4} if "Tiled" in decoder else {}
    decode = node(decoder, samples=["sampler", 0], vae=["vae", 0], **tiles)
    outcome = server.run(short_prompt() | {"vae": node("VAELoader", vae_name=name), "decode": decode})
    assert outcome.calls["recomputed"] == {f"VAE AutoencoderKL ({name})": 1}
    assert psnr(outcome.tensor("pixels"), healthy) > 25


@pytest.mark.parametrize("part", ["diffusion model", "VAE"])
def test_damaged_model_is_named(server, healthy, scaled, part):
    if part == "VAE":
        name = scaled("vae", "damaged.safetensors", {"decoder.conv_in.weight": torch.nan}, "first_stage_model.")
        damaged = short_prompt() | {"vae": node("VAELoader", vae_name=name)}
        damaged["decode"]["inputs"]["vae"] = ["vae", 0]
    else:
        name = scaled("diffusion_models", "damaged.safetensors", {"out.2.weight": torch.nan}, "model.diffusion_model.")
        damaged = short_prompt(model=["unet", 0]) | {"unet": node("UNETLoader", unet_name=name, weight_dtype="default")}
    outcome = server.run(damaged, check=False)
    assert f"The {part} " in outcome.error
    assert "(damaged.safetensors) returned inf or NaN" in outcome.error
    assert "save" not in outcome.history["outputs"]


def test_cancel(server, healthy):
    server.cancel_midway(short_prompt(steps=10000))
    np.testing.assert_array_equal(server.run(short_prompt()).tensor("pixels"), healthy)


def test_unloading_gives_memory_back_to_the_driver(server, healthy):
    server.run(short_prompt())
    assert server.get("/system_stats")["devices"][0]["vram_total"] == 2 << 30
    assert held_vram(server) > 100 * MEBIBYTE
    unload(server)


# ComfyUI keeps 1219 MiB free of weights, and the diffusion model takes 60.
@pytest.mark.parametrize(("free", "resident"), [(1250, True), (24, False)])
def test_model_larger_than_free_vram(server, healthy, inject, free, resident):
    unload(server)
    inject("leave_free", mebibytes=free)
    outcome = server.run(short_prompt())
    assert "loaded partially" in outcome.log
    assert ("usable, 0.00 MB loaded" not in outcome.log.partition("loaded partially")[2][:60]) == resident
    assert outcome.calls["cpu"] == {}
    assert psnr(outcome.tensor("pixels"), healthy) > 50


def test_vae_is_tiled_when_vram_is_full(server, healthy, inject):
    whole = server.run(short_prompt(size=96))
    unload(server)
    inject("leave_free", mebibytes=0)
    outcome = server.run(short_prompt(size=96))
    assert "retrying with tiled VAE decoding" in outcome.log
    assert outcome.calls["spilled_bytes"] > 0
    assert psnr(outcome.tensor("pixels"), whole.tensor("pixels")) > 50  # one tile covers this picture


@pytest.mark.parametrize("phase", range(3))
def test_every_allocation_fails_in_one_of_three_prompts(server, healthy, inject, phase):
    unload(server)
    inject("refuse_allocations", period=3, phase=phase)
    outcome = server.run(short_prompt())
    assert outcome.calls["spilled_bytes"] > 0
    assert psnr(outcome.tensor("pixels"), healthy) > 50


@pytest.mark.parametrize(("times", "remedy"), [(1, "as it was"), (2, "on the CPU")])
def test_lack_of_host_memory_leaves_vram_alone(server, healthy, inject, times, remedy):
    server.run(short_prompt())
    inject("exhaust_host_memory", times=times)
    outcome = server.run(short_prompt())
    assert f"Memory ran out (injected). Running KSampler #sampler again {remedy}" in outcome.log
    assert outcome.calls["recomputed"] == {"node KSampler #sampler": times}
    assert psnr(outcome.tensor("pixels"), healthy) > 40

    after = server.run(short_prompt())
    assert after.calls["gpu"]["convolution"]
    assert outcome.calls["uploaded_bytes"] + after.calls["uploaded_bytes"] < MEBIBYTE


def test_nodes_written_for_cuda(server):
    assert server.run({"node": node("WrittenForCuda", habit="housekeeping")}).calls["gpu"]["linear"] == 2
    outcome = server.run({"node": node("WrittenForCuda", habit="kernel")}, check=False)
    assert "ComfyUI is running on Vulkan" in outcome.error


def test_lost_device_keeps_the_prompt_and_the_queue(server, healthy, inject):
    inject("lose_device")
    log_from = len(server.log)
    interrupted, waiting = server.queue(short_prompt()), server.queue(short_prompt())
    for prompt_id in (interrupted, waiting):
        outcome = server.outcome(prompt_id, log_from)
        assert outcome.error is None
        np.testing.assert_array_equal(outcome.tensor("pixels"), healthy)
    assert outcome.log.count("The GPU was lost (injected). Running KSampler #sampler again on a fresh device") == 1
    assert outcome.calls["gpu"]["convolution"]


def test_device_lost_in_a_replayed_step(server, healthy, inject):
    expected = server.run(short_prompt(steps=5))
    assert expected.calls["replayed"]
    assert not expected.calls["not_replayed"]
    inject("lose_device_in_a_replay")
    outcome = server.run(short_prompt(steps=5))
    assert outcome.calls["recomputed"] == {"node KSampler #sampler": 1}
    np.testing.assert_array_equal(outcome.tensor("pixels"), expected.tensor("pixels"))


def test_device_lost_twice_gives_one_prompt_to_the_cpu(server, healthy, inject):
    inject("lose_device", times=2)
    outcome = server.run(short_prompt())
    assert "again on the CPU" in outcome.log
    assert sum(outcome.calls["recomputed"].values()) == 2
    assert server.get("/vulkan/status")["last_prompt"]["on_cpu"] == "The GPU was lost"
    assert psnr(outcome.tensor("pixels"), healthy) > 40

    after = server.run(short_prompt())
    assert after.calls["gpu"]["convolution"]
    np.testing.assert_array_equal(after.tensor("pixels"), healthy)


def test_device_lost_between_prompts(server, healthy, inject):
    server.run(short_prompt())
    inject("lose_idle_device")
    server.post("/free", {"unload_models": True})
    outcome = server.run(short_prompt())
    assert "on a fresh device" in outcome.log
    np.testing.assert_array_equal(outcome.tensor("pixels"), healthy)


def test_device_that_stays_lost_leaves_the_cpu(server, healthy, inject):
    inject("unplug")
    outcome = server.run(short_prompt())
    assert "the CPU takes over until ComfyUI restarts" in outcome.log
    assert psnr(outcome.tensor("pixels"), healthy) > 40
    assert "unplugged" in server.get("/vulkan/status")["report"]["problem"]
    assert server.get("/system_stats")["devices"][0]["type"] == "cpu"
    inject("mend")
    server.forget_models()  # the models that were loaded for the CPU
    assert server.run(short_prompt()).calls["gpu"]["convolution"]


def test_kind_that_fails_three_times_is_switched_off(server, healthy, inject):
    inject("break_kernels", kind="convolution")
    outcome = server.run(short_prompt())
    assert "convolution kernels switched off" in outcome.log
    assert any("failed three times" in reason for reason in outcome.calls["cpu"])
    assert psnr(outcome.tensor("pixels"), healthy) > 40
    assert "FAILED" in server.get("/vulkan/status")["report"]["devices"][0]["self_tests"]["convolution"]["summary"]
    assert server.run(short_prompt()).calls["recomputed"] == {}
