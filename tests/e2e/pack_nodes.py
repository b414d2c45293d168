"""Custom nodes with the habits of real packs: they replace functions, hold layers and models, and have effects."""

import functools
import os
import shutil
from collections import Counter
from unittest import mock

import comfy.model_management as management
import comfy.sd
import folder_paths
import torch
from aiohttp import web
from comfy.ldm.modules.attention import optimized_attention
from server import PromptServer

management.get_torch_device = lambda: torch.device("cpu")  # as packs do that find no CUDA card

runs = Counter()
NODE_CLASS_MAPPINGS = {}
CONDITIONING, IMAGE, LATENT, MODEL, STRING = "CONDITIONING", "IMAGE", "LATENT", "MODEL", "STRING"


def node(*returns, **flags):
    """Makes a node of a function, whose annotations are the types of its inputs."""

    def register(function):
        inputs = {name: (kind, {}) for name, kind in function.__annotations__.items()}
        members = {
            "RETURN_TYPES": returns,
            "FUNCTION": "run",
            "INPUT_TYPES": classmethod(lambda _: {"required": inputs}),
            "run": staticmethod(function),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members | flags)

    return register


@PromptServer.instance.routes.post("/pack/runs")
async def take_runs(request):
    response = web.json_response(runs)
    runs.clear()
    return response


@node("CONDITIONING", API_NODE=True)
def PaidText(conditioning: CONDITIONING):
    runs["PaidText"] += 1
    return (conditioning,)


@node("FLOAT", API_NODE=True)
def PaidNumber(conditioning: CONDITIONING):
    runs["PaidNumber"] += 1
    return (0.0,)


@node("MODEL", OUTPUT_NODE=True)
def SavesModel(model: MODEL, conditioning: CONDITIONING):
    runs["SavesModel"] += 1
    return (model,)


@node("LATENT")
def LosesDevice(samples: LATENT, after: IMAGE):
    """At its first run."""
    from vk_runtime import DeviceLost

    runs["LosesDevice"] += 1
    if runs["LosesDevice"] == 1:
        raise DeviceLost("injected")
    return (samples,)


@node("MODEL")
def TriplesQueries(model: MODEL, by: STRING):
    """Replaces PyTorch's attention while the model runs."""
    stock = torch.nn.functional.scaled_dot_product_attention

    @functools.wraps(stock)
    def tripled(query, *args, **kwargs):
        return stock(3 * query, *args, **kwargs)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (tripled if func is stock else func)(*args, **kwargs or {})

    def call(apply_model, given):
        with Mode() if by == "mode" else mock.patch.object(torch.nn.functional, stock.__name__, tripled):
            return apply_model(given["input"], given["timestep"], **given["c"])

    (model := model.clone()).set_model_unet_function_wrapper(call)
    return (model,)


@node("MODEL")
def HoldsLayer(model: MODEL, dtype: STRING):
    """Attends to a picture's embedding through a layer of its own, as IPAdapter does."""
    generator, options = torch.Generator().manual_seed(0), {"device": model.load_device, "dtype": getattr(torch, dtype)}
    weight, embedding = (torch.randn(1, rows, 16, generator=generator).half().to(**options) for rows in (1280, 4))

    def attend(out, extra):
        keys = torch.nn.functional.linear(embedding, weight[0, : out.shape[-1]] / 4)
        return out + optimized_attention(out, keys, keys, extra["n_heads"])

    (model := model.clone()).set_model_attn2_output_patch(attend)
    return (model,)


@node("MODEL")
def Overwrites(model: MODEL, path: STRING, source: STRING, when: STRING):
    """Stands in for cp, or without a source for the start of wget."""

    def overwrite():
        shutil.copyfile(source, path) if source else os.truncate(path, 0)

    if when == "between nodes":
        overwrite()
        return (model,)
    (model := model.clone()).add_wrapper("prepare_sampling", lambda go, *a, **k: (overwrite(), go(*a, **k))[1])
    return (model,)


@node("MODEL")
def KeepsModel(name: STRING):
    return (_load_once(name),)


@functools.cache
def _load_once(name):
    return comfy.sd.load_diffusion_model(folder_paths.get_full_path("checkpoints", f"{name}.safetensors"))
