"""Checks of int8 arithmetic on a small Flux with outlier channels, which run inside ComfyUI."""

import functools

import torch

import vk_runtime
from lowbit import files
from lowbit.diffusion import CPU, adapted, difference, flux_weights, load_gguf
from runtime.checks import seeded as numbers
from vk_runtime.backend import devices


@functools.cache
def weights_with_outliers():
    """A few channels of every block's inputs and hidden layer are some twenty times the size of the others."""
    weights = {key: tensor.bfloat16().float() for key, tensor in flux_weights().items()}
    for key, tensor in weights.items():
        if key.endswith(("mod.lin.bias", "modulation.lin.bias")):
            tensor.view(-1, 3, 256)[:, 1, 5::128] += 20
        elif key.endswith("mlp.0.bias"):
            tensor[7::256] += 20
    return weights


def load(folder, name):
    import comfy.sd

    if name[0] == "Q":
        files.write_gguf(folder / f"{folder.name}.gguf", weights_with_outliers(), [name], "flux")
        return load_gguf(folder)
    files.write_safetensors(path := folder / f"{name}.safetensors", weights_with_outliers(), name)
    return comfy.sd.load_diffusion_model(str(path))


def predict(model, vram=1e12, attention="pytorch"):
    """`attention` is what a node has selected, if any."""
    from comfy.ldm.modules.attention import get_attention_function

    model.partially_load(model.load_device, vram)
    latent, text, pooled = (
        numbers(*shape).to(model.load_device) for shape in ((1, 16, 24, 24), (1, 80, 4096), (1, 768))
    )
    time, options = torch.tensor([0.7]).to(model.load_device), {}
    if attention:
        options["optimized_attention_override"] = lambda _, *args, **more: get_attention_function(attention)(
            *args, **more
        )
    vk_runtime.statistics.take()
    out = model.model.apply_model(latent, time, c_crossattn=text, y=pooled, transformer_options=options)
    return out.cpu() - latent.cpu(), vk_runtime.statistics.take()["gpu"]


@functools.cache
def unquantised():
    import comfy.sd

    options = {"dtype": torch.float32, "load_device": CPU}
    return predict(comfy.sd.load_diffusion_model_state_dict(dict(weights_with_outliers()), options))[0]


def under(setting, function, *arguments):
    gpu = devices.gpu()
    before, gpu.policy = gpu.policy, setting
    devices.changed()
    try:
        return function(*arguments)
    finally:
        gpu.policy = before
        devices.changed()


@torch.inference_mode()
def stock_error(folder, name):
    return difference(predict(load(folder, name))[0], unquantised())


@torch.inference_mode()
def errors(folder, name):
    """By default, and under VKRT_INT8=off."""
    model = load(folder, name)
    (result, launches), (exact, exact_launches) = predict(model), under("off", predict, model)
    assert launches["int8 linear"] >= 8
    assert "int8 linear" not in exact_launches
    model.detach()
    return difference(result, unquantised()), difference(exact, unquantised())


@torch.inference_mode()
def streams_with_a_lora(folder, name):
    model = load(folder, name)
    plain, patched = predict(model)[0], adapted(model, "lora")
    resident, launches = predict(patched)
    assert launches["int8 linear"] >= 8
    assert difference(resident, under("off", predict, patched)[0]) < difference(resident, plain) / 2
    assert predict(patched, -1e12)[0].equal(resident)
    patched.detach()


@torch.inference_mode()
def leaves_marked_layers_exact(folder):
    model = load(folder, "int8 convrot")
    for layer in model.model.modules():
        layer._full_precision_mm_config = True  # as "full_precision_matrix_mult" in a file sets it
    assert "int8 linear" not in predict(model)[1]
    model.detach()


@torch.inference_mode()
def attends_in_int8(folder):
    """Under the flag, unless a node selects ComfyUI's exact function."""
    import sageattention

    model = load(folder, "dense")
    result, launches = predict(model, attention=None)
    assert predict(model, attention="sage")[0].equal(result)
    assert (launches["int8 attention"], launches.get("attention")) == (2, None)
    exact, launches = predict(model)
    assert "int8 attention" not in launches
    assert difference(result, unquantised()) < 1.25 * difference(exact, unquantised())
    model.detach()

    q, k, v = (numbers(1, 40, 2, 64, dtype=torch.float16, seed=seed) for seed in range(3))
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2).double() for x in (q, k, v)))
    assert (
        difference(sageattention.sageattn(q.to("vk"), k.to("vk"), v.to("vk"), "NHD").cpu(), expected.transpose(1, 2))
        < 0.02
    )
