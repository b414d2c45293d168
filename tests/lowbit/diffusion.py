"""Checks on a small Flux, which run inside ComfyUI. The reference is its dequantised twin on the CPU."""

import functools

import pytest
import torch

import vk_runtime
from lowbit import files
from runtime.checks import seeded as numbers
from testbed import seeded

CPU, GPU = torch.device("cpu"), torch.device("vk", 0)
BLOCK = "diffusion_model.double_blocks.0"


@functools.cache
def flux_weights():
    return {
        key: tensor.float()
        for key, tensor in seeded.diffusion_model("flux", True).model.diffusion_model.state_dict().items()
    }


def load_gguf(folder):
    """The file that is named after its folder."""
    import folder_paths
    import nodes

    folder_paths.add_model_folder_path("diffusion_models", str(folder))
    node, file = nodes.NODE_CLASS_MAPPINGS["VulkanGGUFDiffusionModelLoader"], f"{folder.name}.gguf"
    assert file in node.INPUT_TYPES()["required"]["unet_name"][0]
    return node().load_unet(file)[0]


def load(folder, name):
    """The model by way of its loader node, and its twin."""
    import comfy.sd
    import folder_paths
    import nodes

    if name[0] == "Q":
        values = files.write_gguf(folder / f"{folder.name}.gguf", flux_weights(), name.split("+"), "flux")
        model = load_gguf(folder)
    else:
        folder_paths.add_model_folder_path("diffusion_models", str(folder))
        values = files.write_safetensors(folder / f"{folder.name}.safetensors", flux_weights(), name)
        (model,) = nodes.UNETLoader().load_unet(f"{folder.name}.safetensors", "default")
    return model, comfy.sd.load_diffusion_model_state_dict(values, {"dtype": torch.float32, "load_device": CPU})


def predict(model, vram=None, hooks=None):
    """One call of the model. `vram` is the memory that it may gain, or give up if negative."""
    model.partially_load(model.load_device, 1e12 if vram is None else vram)
    model.apply_hooks(hooks)
    place = model.load_device
    latent, text, pooled = (numbers(*shape).to(place) for shape in ((1, 16, 8, 8), (1, 16, 4096), (1, 768)))
    vk_runtime.statistics.take()
    out = (
        model.model.apply_model(latent, torch.tensor([0.7]).to(place), c_crossattn=text, y=pooled).cpu() - latent.cpu()
    )
    return out, vk_runtime.statistics.take()


def difference(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@torch.inference_mode()
def runs_packed(folder, name, share):
    from comfy.model_management import module_size

    model, twin = load(folder, name)
    (actual, counts), expected = predict(model), predict(twin)[0]
    assert difference(actual, expected) < (1e-3 if "MXFP4" in name else 2e-5)  # what has no decoder is kept in fp16
    matrices = sum(files.is_packed(*item) for item in flux_weights().items())
    assert counts["gpu"]["low-bit"] >= matrices // (3 if "MXFP4" in name else 1)
    sizes = [module_size(each.get_model_object(BLOCK)) for each in (model, twin)]
    assert sizes[0] < share * sizes[1] / 2
    assert counts["uploaded_bytes"] < 10_000
    model.detach()


def adapter(kind):
    """A file's tensors. The LoRA has a slice of the fused qkv weight, a change of bias and an odd rank."""
    layer, parts = f"{BLOCK}.img_mlp.0", {}
    if kind in ("lora", "dora"):
        parts = {"lora_up.weight": (1024, 5), "lora_down.weight": (5, 256)}
    elif kind == "loha":
        parts = {"hada_w1_a": (1024, 4), "hada_w1_b": (4, 256), "hada_w2_a": (1024, 3), "hada_w2_b": (3, 256)}
    elif kind == "lokr":
        parts = {"lokr_w1": (4, 4), "lokr_w2": (256, 64)}
    tensors = {f"{layer}.{part}": numbers(*shape) * (0.3 if kind == "loha" else 0.2) for part, shape in parts.items()}
    if kind == "dora":
        tensors[f"{layer}.dora_scale"] = 1 + numbers(1024, 1) / 10
    if kind == "lora":
        sliced = "transformer.transformer_blocks.0.attn.to_v"
        tensors |= {f"{layer}.alpha": torch.tensor(2.0), f"{layer}.diff_b": numbers(1024) / 10}
        tensors |= {f"{sliced}.lora_B.weight": numbers(256, 4) / 8, f"{sliced}.lora_A.weight": numbers(4, 256) / 8}
    return tensors


def adapted(model, *kinds):
    import comfy.sd

    for strength, kind in zip((0.8, -0.3), kinds, strict=False):
        model = comfy.sd.load_lora_for_models(model, None, adapter(kind), strength, 0)[0]
    return model


@torch.inference_mode()
def takes_an_adapter(folder, name, kinds):
    model, twin = load(folder, name)
    plain, plain_counts = predict(model)
    patched, expected = adapted(model, *kinds), predict(adapted(twin, *kinds))[0]
    assert difference(plain, expected) > 0.01
    predict(patched)
    resident, counts = predict(patched)
    assert difference(resident, expected) < 2e-5
    if set(kinds) == {"lora"} and name != "dense":
        # Two thin products for each of two layers, and no weight written out.
        assert counts["gpu"]["low-bit"] == plain_counts["gpu"]["low-bit"]
        assert counts["gpu"]["linear"] == plain_counts["gpu"].get("linear", 0) + 4
        assert counts["uploaded_bytes"] < 20_000

    layer = patched.get_model_object(f"{BLOCK}.img_mlp.0")
    for vram, place in ((-1e12, CPU), (model.model_size() * 0.9, None), (None, GPU), (-1e12, CPU)):
        moved = predict(patched, vram)[0]
        assert place in (None, layer.weight.device)
        assert difference(moved, expected) < 2e-5 if name == "dense" else torch.equal(moved, resident)
    patched.detach()
    assert difference(predict(patched, 1)[0], expected) < 2e-5
    assert layer.weight.device == CPU

    predict(patched)
    assert torch.equal(predict(model)[0], plain)
    model.detach()


@torch.inference_mode()
def takes_a_hook(folder, name):
    import comfy.hooks

    model, twin = load(folder, name)
    model, hooks = adapted(model, "lora"), comfy.hooks.create_hook_lora(adapter("lora"), -0.3, 0)
    without, expected = predict(model)[0], predict(adapted(twin, "lora", "lora"))[0]
    model.register_all_hook_patches(hooks, comfy.hooks.create_target_dict(comfy.hooks.EnumWeightTarget.Model))
    for _ in range(2):  # the second time, ComfyUI would use its cache
        assert difference(predict(model, hooks=hooks)[0], expected) < 2e-5
        assert torch.equal(predict(model)[0], without)
    model.detach()


@torch.inference_mode()
def patches_a_convolution(folder, name):
    """GGUF converters reshape such a weight into rows of 256. It is unpacked once, as the file is read."""
    import comfy.model_patcher
    import comfy.ops
    from comfy.weight_adapter import LoRAAdapter

    from comfyui_vulkan.lowbit.gguf_file import GGUFFile

    weights = {"0.weight": numbers(32, 8, 3, 3)}
    if name == "e4m3":
        dtype, values = files.E4M3, (weights := {"0.weight": weights["0.weight"].to(files.E4M3)})
    else:
        dtype, values = (
            torch.float32,
            files.write_gguf(folder / "a.gguf", weights, [name], "sd1", packs=lambda *_: True),
        )
        weights, values = GGUFFile(folder / "a.gguf").tensors(), {"0.weight": values["0.weight"].half()}
    network = torch.nn.Sequential(comfy.ops.manual_cast.Conv2d(8, 32, 3, bias=False, dtype=dtype))
    network.load_state_dict(weights)
    patcher, image = comfy.model_patcher.ModelPatcher(network, GPU, CPU), numbers(1, 8, 6, 6)
    up, down = numbers(32, 2, 1, 1) / 4, numbers(2, 8, 3, 3) / 4
    patcher.add_patches({"0.weight": LoRAAdapter(set(), (up, down, None, None, None, None))})
    patcher.partially_load(GPU, 1e9)
    merged = values["0.weight"].float() + (up.flatten(1) @ down.flatten(1)).view(32, 8, 3, 3)
    assert difference(network(image.to(GPU)).cpu(), torch.nn.functional.conv2d(image, merged)) < 2e-6


@torch.inference_mode()
def computes_in_fp16(folder, name):
    model, twin = (adapted(each, "lora") for each in load(folder, name))
    model.set_model_compute_dtype(torch.float16)
    actual, counts = predict(model)
    assert counts["gpu"]["low-bit"]
    assert 1e-5 < difference(actual, predict(twin)[0]) < 4 * torch.finfo(torch.float16).eps
    model.detach()


@torch.inference_mode()
def saves_with_its_lora(folder, name):
    import comfy.sd

    model, twin = (adapted(each, "lora") for each in load(folder, name))
    before = predict(model)[0]
    path = str(folder / "saved.safetensors")
    if name[0] == "Q":
        with pytest.raises(ValueError, match="GGUF file cannot be saved"):
            comfy.sd.save_checkpoint(path, model)
    else:
        comfy.sd.save_checkpoint(path, model)
        saved = comfy.sd.load_diffusion_model(path)
        expected = predict(twin)[0]
        without = predict(load(folder, name)[1])[0]
        assert difference(predict(saved)[0], expected) < difference(without, expected) / 3  # it was requantised
        saved.detach()
    assert torch.equal(predict(model)[0], before)
    model.detach()


@torch.inference_mode()
def takes_a_merge(folder, name):
    from comfy_extras.nodes_model_merging import ModelMergeSimple

    (folder / "other").mkdir()
    pairs = zip(load(folder, name), load(folder / "other", "Q2_K"), strict=True)
    model, twin = (ModelMergeSimple().merge(first, second, 0.7)[0] for first, second in pairs)
    assert difference(predict(model)[0], predict(twin)[0]) < 2e-5
    model.detach()


@torch.inference_mode()
def multiplies_kitchen_tensors(name):
    """As a custom node would, without a layer."""
    from comfy_kitchen.tensor import QuantizedTensor, TensorCoreAWQW4A16Layout

    from qlinear.samples import sample

    if name == "awq":
        awq, values = sample("awq", 256, 256)
        params = TensorCoreAWQW4A16Layout.Params(awq.block_scale, torch.float32, (256, 256), awq.block_zero)
        weight = QuantizedTensor(awq.data, "TensorCoreAWQW4A16Layout", params)
    else:
        weight = QuantizedTensor.from_float(numbers(256, 256), "TensorWiseINT8Layout", **files.LAYERS[name][1])
        values = weight.dequantize()
    source, bias, linear = numbers(37, 256), numbers(256), torch.nn.functional.linear
    for call in (
        linear,
        lambda x, w, b: linear(x, w.t(), b),
        lambda x, w, b: torch.addmm(b, x, w.t()),
        lambda x, w, b: x @ w,
    ):
        operands = [tensor.to(GPU) for tensor in (source, weight, bias)]
        vk_runtime.statistics.take()
        assert difference(call(*operands).cpu(), call(source, values, bias)) < 2e-6
        assert vk_runtime.statistics.take()["gpu"]["low-bit"]
