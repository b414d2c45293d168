"""Stands for a node pack. Between its yields, each function prepares a model, changes it unseen, and restores it."""

import inspect
from unittest import mock

import comfy.sd
import torch
from comfy.ldm.modules.diffusionmodules import openaimodel

from models.scenes import noise


def nothing(model):
    yield model
    yield


def bypass_lora(model):
    layer = "diffusion_model.time_embed.2"
    size = model.get_model_object(layer).out_features
    lora = {f"{layer}.lora_up.weight": noise(size, 4) / 2, f"{layer}.lora_down.weight": noise(4, size) / size**0.5}
    patched = comfy.sd.load_bypass_lora_for_models(model, None, lora, 1.0, 0)[0]
    yield patched
    adapter = patched.get_model_object(layer).forward.__self__.adapter
    adapter.multiplier = 0.0
    yield
    patched.eject_model()


def global_hook(model):
    yield model
    last = model.model.diffusion_model.out[2]
    with torch.nn.modules.module.register_module_forward_hook(lambda layer, _, y: 2 * y if layer is last else y):
        yield


class _Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is torch.nn.functional.silu else result


def function_mode(model):
    yield model
    with _Halving():
        yield


def cpu_scalar(model):
    gain, attention = torch.tensor(1.0), model.model.diffusion_model.middle_block[1].proj_out
    with mock.patch.object(attention, "forward", gain.mul):
        yield model
        gain.fill_(-1)
        yield


def edited_source(model):
    yield model
    with mock.patch.object(openaimodel, "apply_control"):
        source = inspect.getsource(_APPLY_CONTROL).replace("return h", "return h * 0.9")
        exec(source, vars(openaimodel))
        yield


_APPLY_CONTROL = openaimodel.apply_control


def data(model):
    yield model
    bias = model.model.diffusion_model.out[2].bias
    bias.data = -bias
    yield
    bias.data = -bias


def sampler(model, x, sigmas, extra_args, **_):
    """Calls nothing of its own, and changes a layer without its __setattr__."""
    last = model.inner_model.inner_model.diffusion_model.out[2]
    for step, sigma in enumerate(sigmas[:-1]):
        vars(last)["padding_mode"] = "circular" if step == 3 else "zeros"
        x = x + (x - model(x, sigma[None], **extra_args)) * (sigmas[step + 1] / sigma - 1)
    return x
