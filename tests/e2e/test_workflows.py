"""Workflows posted to a running server give stock ComfyUI's results, and run wholly on the GPU."""

import json
import os
import signal

import numpy as np
import psutil
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

from e2e.prompts import short_prompt
from testbed.server import node, psnr, save_picture, text_to_image

HEAVY_KINDS = {"linear", "convolution", "attention", "norm"}


@pytest.fixture(scope="module")
def servers(start_server, stock_server, server):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children would ignore Ctrl-C
    two_devices = {"PYTORCH_VULKAN_DEVICE": "llvmpipe,llvmpipe"}
    return {"stock": stock_server, "fp32": start_server("--force-fp32", environment=two_devices), "fp16": server}


@pytest.fixture(scope="module")
def photo(servers):
    """The picture that ships with ComfyUI, as an input of every server."""
    picture = Image.open(f"{os.environ['COMFYUI_PATH']}/input/example.png").convert("RGB").resize((64, 64))
    for server in servers.values():
        server.upload("photo.png", picture)
    return np.asarray(picture) / 255


def assert_on_gpu(outcome, kinds=HEAVY_KINDS):
    assert outcome.ran_on_gpu
    assert kinds <= set(outcome.calls["gpu"])


def assert_matches(outcome, expected):
    assert_on_gpu(outcome)
    latent = expected.tensor("latent")
    np.testing.assert_allclose(outcome.tensor("latent"), latent, rtol=0, atol=1e-3 * latent.std())
    assert expected.tensor("pixels").std() > 0.1
    np.testing.assert_allclose(outcome.tensor("pixels"), expected.tensor("pixels"), rtol=0, atol=1e-3)
    np.testing.assert_allclose(outcome.picture(), expected.picture(), rtol=0, atol=1.01 / 255)


# The second of three steps lies halfway between two timesteps.
@pytest.mark.parametrize(
    ("sampler", "steps"), [("euler", 2), ("euler_ancestral", 2), ("dpmpp_sde", 2), ("dpmpp_2m", 3)]
)
def test_text_to_image_matches_stock(servers, stock, sampler, steps):
    workflow = text_to_image(width=32, height=32, sampler_name=sampler, steps=steps)
    assert_matches(servers["fp32"].run(workflow), stock(workflow))


@pytest.mark.slow
def test_image_to_image_matches_stock(servers, stock, photo):
    workflow = text_to_image(denoise=0.6, steps=2) | {
        "photo": node("LoadImage", image="photo.png"),
        "small": node("ImageScale", image=["photo", 0], width=32, height=40, upscale_method="area", crop="center"),
        "start": node("VAEEncode", pixels=["small", 0], vae=["loader", 2]),
    }
    assert_matches(servers["fp32"].run(workflow), stock(workflow))


def test_default_precision_is_within_40_db(servers, stock):
    workflow = text_to_image(width=32, height=32, steps=2)
    servers["fp16"].forget_models()
    outcome = servers["fp16"].run(workflow)
    assert_on_gpu(outcome)
    assert "model weight dtype torch.float16" in outcome.log
    assert "text encoder model load device: vk:0" in outcome.log
    assert "Using pytorch attention in VAE" in outcome.log
    assert outcome.calls["uploaded_bytes"] > 300e6  # the checkpoint, less the part of the VAE that encodes
    assert outcome.calls["recomputed"] == {}
    assert psnr(outcome.tensor("pixels"), stock(workflow).tensor("pixels")) >= 40

    again = servers["fp16"].run(text_to_image(width=32, height=32, seed=2, steps=1))
    assert again.calls["uploaded_bytes"] < 5e6


def test_comfyui_sees_the_cards(servers):
    server = servers["fp32"]
    devices = server.get("/system_stats")["devices"]
    assert [(device["type"], device["index"]) for device in devices] == [("vk", 0), ("vk", 1)]
    assert all("llvmpipe" in device["name"] and 0 < device["vram_free"] < device["vram_total"] for device in devices)
    assert "gpu:1" in json.dumps(server.get("/object_info/SelectModelDevice"))
    for line in ("device: vk:1 llvmpipe", "tier: matrix", "self-test, attention: passed", "diffusion model float32"):
        assert line in server.log
    assert "is a software driver, not a GPU" in server.log
    for line in ("FAILED", "stood aside", "Device: cpu", "Torch already imported"):
        assert line not in server.log


@pytest.mark.parametrize(
    "placement",
    [
        node("MultiGPU_WorkUnits", model=["loader", 0], max_gpus=2),
        node("SelectModelDevice", model=["loader", 0], device="gpu:1"),
    ],
    ids=lambda placement: placement["class_type"],
)
@pytest.mark.slow
def test_second_device(servers, stock, placement):
    server = servers["fp32"]
    outcome = server.run(text_to_image(width=32, height=32, steps=2, model=["placed", 0]) | {"placed": placement})
    assert_matches(outcome, stock(text_to_image(width=32, height=32, steps=2)))
    assert server.get("/system_stats")["devices"][1]["torch_vram_total"] > 50e6


@pytest.mark.network
@pytest.mark.parametrize(("precision", "least_psnr"), [("fp32", 80), ("fp16", 45)])
@pytest.mark.slow
def test_trained_vae_round_trip(servers, stock, photo, models, precision, least_psnr):
    path = models / "vae" / "trained.safetensors"
    if not path.exists():
        path.symlink_to(hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors"))
    workflow = {
        "vae": node("VAELoader", vae_name=path.name),
        "photo": node("LoadImage", image="photo.png"),
        "encode": node("VAEEncode", pixels=["photo", 0], vae=["vae", 0]),
        "decode": node("VAEDecode", samples=["encode", 0], vae=["vae", 0]),
        **save_picture("decode"),
    }
    outcome = servers[precision].run(workflow)
    assert_on_gpu(outcome, {"convolution", "attention", "norm"})
    assert outcome.calls["recomputed"] == {}
    assert psnr(outcome.tensor("pixels"), stock(workflow).tensor("pixels")) >= least_psnr
    assert psnr(outcome.picture(), photo) > 20


def test_ctrl_c_in_the_middle_of_a_step(servers):
    """It ends this file's own server, so it comes last."""
    server = servers["fp32"]
    log_from = len(server.log)
    server.queue(short_prompt(size=1024))
    server.wait_for(lambda: "0/1 [" in server.log[log_from:])
    process = psutil.Process(server.process.pid)
    began = process.cpu_times().user
    server.wait_for(lambda: process.cpu_times().user > began + 3)  # the driver is at work
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(timeout=120) == 0
    for words in ("Traceback", "Fatal", "lost", "reset", "Prompt executed"):
        assert words not in server.log[log_from:]
