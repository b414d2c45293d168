"""Files and workflows as other people's tools write them. These checks run inside ComfyUI."""

import contextlib
import shutil
from unittest import mock

import torch

import vk_runtime
from lowbit import files
from lowbit.diffusion import BLOCK, CPU, adapted, difference, flux_weights, load, load_gguf, predict
from runtime.checks import seeded as numbers
from testbed import seeded
from testbed.architectures import ARCHITECTURES

TWIN = {"dtype": torch.float32, "load_device": CPU}
MARKER = "__index_timestep_zero__"


def sample(model, architecture, **extras):
    """What one step changes in a latent."""
    import comfy.sample
    import node_helpers

    form = model.get_model_object("latent_format")
    latent = numbers(1, form.latent_channels, *[1] * (form.latent_dimensions == 3), 8, 8)
    prompt = node_helpers.conditioning_set_values(seeded.conditioning(architecture, 16, tiny=True), extras)
    settings = (1, 1.0, "euler", "simple", prompt, prompt, latent)
    return comfy.sample.sample(model, latent * 0, *settings, denoise=0.5, disable_pbar=True) - latent


@contextlib.contextmanager
def small_copy(architecture):
    """ComfyUI knows most models only at their real width. Yields what it detects in each file, for comparison."""
    import comfy.model_detection
    import comfy.supported_models

    described, detected = ARCHITECTURES[architecture], []
    small = described.config | described.tiny | ({"model_channels": 64} if architecture == "sdxl" else {})

    def configure(found, *_):
        detected.append(found)
        return getattr(comfy.supported_models, described.name)(found | small)

    with mock.patch.object(comfy.model_detection, "model_config_from_unet_config", configure):
        config = configure({})
        config.set_inference_dtype(torch.float32, None)
        yield seeded.weights(config.get_model({}).diffusion_model.state_dict()), detected


def as_ggml_shapes_it(key, tensor):
    if tensor.dim() == 5:
        tensor = tensor.flatten(0, 1)
    if tensor.dim() == 2 and key.endswith((".proj_in.weight", ".proj_out.weight")):
        tensor = tensor[..., None, None]
    while tensor.dim() > 1 and len(tensor) == 1:
        tensor = tensor[0]
    return tensor


@torch.inference_mode()
def loads_ggml_shapes(folder, architecture):
    """stable-diffusion.cpp also adds a prefix, and packs whatever has whole blocks in its last dimension."""
    import comfy.sd

    def packs(key, tensor):
        return tensor.numel() and tensor.shape[-1] % 256 == 0 and tensor.dim() <= 2 and not key.endswith("bias")

    prefix, extras = "model.diffusion_model.", {}
    with small_copy(architecture) as (weights, detected):
        if architecture == "qwen-image":
            weights[MARKER], extras = torch.tensor([]), {"reference_latents": [numbers(1, 16, 1, 4, 6)]}
        stored = {prefix + key: as_ggml_shapes_it(key, tensor) for key, tensor in weights.items()}
        assert MARKER in weights or any(stored[prefix + key].shape != weights[key].shape for key in weights)
        values = files.write_gguf(folder / f"{folder.name}.gguf", stored, ["Q8_0"], None, packs=packs)
        model = load_gguf(folder)
        values = {key: values[prefix + key].view(tensor.shape) for key, tensor in weights.items()}
        twin = comfy.sd.load_diffusion_model_state_dict(values, TWIN)
    assert detected[-2] == detected[-1]
    assert hasattr(model.model.diffusion_model, MARKER) == (MARKER in weights)
    vk_runtime.statistics.take()
    actual = sample(model, architecture, **extras)
    assert vk_runtime.statistics.take()["gpu"]["low-bit"]
    assert difference(actual, sample(twin, architecture, **extras)) < 2e-5


@torch.inference_mode()
def loads_diffusers_names(folder, names):
    """K-quants keep v in more bits than q and k, so a fused layer has several formats."""
    import comfy.sd
    import comfy.utils
    from comfy.model_management import module_size

    native, weights = flux_weights(), {}
    for key, place in comfy.utils.flux_to_diffusers(ARCHITECTURES["flux"].tiny).items():
        source, part = (place, None) if isinstance(place, str) else place[:2]
        if source in native:
            weights[key] = native[source].narrow(*part) if part else native[source]
    values = files.write_gguf(folder / f"{folder.name}.gguf", weights, names, "flux")
    model = load_gguf(folder)
    twin = comfy.sd.load_diffusion_model_state_dict({key: value.clone() for key, value in values.items()}, TWIN)
    for layer in (f"{BLOCK}.img_attn.qkv", "diffusion_model.single_blocks.0.linear1"):
        assert module_size(model.get_model_object(layer)) < module_size(twin.get_model_object(layer)) / 3
    for kinds in ((), ("lora",)):
        with vk_runtime.profile() as profile:
            actual = predict(adapted(model, *kinds))[0]
        assert not any(row.label.startswith("unpack") for row in profile.rows)
        assert difference(actual, predict(adapted(twin, *kinds))[0]) < 2e-5
    model.detach()
    twin.detach()
    fused, expected = (each.get_model_object(f"{BLOCK}.img_attn.qkv.weight") for each in (model, twin))
    assert torch.equal(fused.dequantize(), expected)


def control_lora():
    """In the layout of Flux's Canny and Depth LoRAs, which double the model's input."""
    lora = {}
    for key, tensor in flux_weights().items():
        layer = key.removesuffix(".weight")
        if tensor.dim() == 2:
            rows, depth = len(tensor), tensor.shape[1] * (2 if layer == "img_in" else 1)
            lora[f"{layer}.lora_A.weight"] = numbers(4, depth) / depth**0.5
            lora |= {f"{layer}.lora_B.weight": numbers(rows, 4) / 8, f"{layer}.lora_B.bias": numbers(rows) / 20}
        elif layer.endswith("_norm"):
            lora[f"{layer}.scale"] = (1 + numbers(len(tensor)) / 4).to(files.E4M3).float()
    return lora


@torch.inference_mode()
def takes_a_control_lora(folder, name):
    import comfy.model_management as management
    import comfy.sd

    is_packed = files.is_packed

    def packs_the_input_too(key, tensor):
        return is_packed(key, tensor) or key == "img_in.weight"

    with mock.patch.object(files, "is_packed", packs_the_input_too):
        model, twin = load(folder, name)
    plain = sample(model, "flux")
    widened, twin = (comfy.sd.load_lora_for_models(each, None, control_lora(), 1, 0)[0] for each in (model, twin))
    hint = {"concat_latent_image": numbers(1, 16, 8, 8).flip(1)}
    expected = sample(twin, "flux", **hint)
    assert difference(sample(twin, "flux"), expected) > 0.01
    for state in (management.vram_state, management.VRAMState.NO_VRAM):
        management.unload_all_models()
        with mock.patch.object(management, "vram_state", state):
            assert difference(sample(widened, "flux", **hint), expected) < 2e-5
    assert torch.equal(sample(model, "flux"), plain)
    management.unload_all_models()


@torch.inference_mode()
def loads_by_any_node(folder):
    """The names are those of the ComfyUI-GGUF pack, which is not installed, and of ComfyUI's own loader."""
    import folder_paths
    import nodes
    from app.model_manager import ModelFileManager

    expected, file = predict(load(folder, "Q4_K")[0])[0], f"{folder.name}.gguf"
    for name, inputs in {
        "UnetLoaderGGUF": {},
        "UnetLoaderGGUFAdvanced": {"dequant_dtype": "target", "patch_dtype": "float32", "patch_on_device": True},
        "UNETLoader": {"weight_dtype": "fp8_e4m3fn_fast"},
    }.items():
        node = nodes.NODE_CLASS_MAPPINGS[name]
        assert list(node.INPUT_TYPES()["required"]) == ["unet_name", *inputs]
        assert file in node.INPUT_TYPES()["required"]["unet_name"][0]
        actual, counts = predict(getattr(node(), node.FUNCTION)(unet_name=file, **inputs)[0])
        assert counts["gpu"]["low-bit"] and torch.equal(actual, expected)
    assert file in [entry["name"] for entry in ModelFileManager().get_model_file_list("diffusion_models")]
    folder_paths.add_model_folder_path("loras", str(folder))
    assert file not in folder_paths.get_filename_list("loras")


def finds_the_mmproj_file(folder):
    """The pack's loaders have no input for it."""
    import comfy.sd
    import folder_paths
    import nodes

    from comfyui_vulkan.lowbit import gguf_text

    model = folder / "Qwen2.5-VL-7B-Instruct-UD-Q4_K_XL.gguf"
    files.write_gguf(model, {"output_norm.weight": numbers(8)}, [], "qwen2vl")
    for name in ("Qwen2.5-VL-3B-Instruct-mmproj-F16.gguf", "Qwen2.5-VL-7B-Instruct-mmproj-BF16.gguf"):
        shutil.copy(model, folder / name)
    folder_paths.add_model_folder_path("text_encoders", str(folder))
    with (
        mock.patch.object(gguf_text, "text_encoder", return_value={}) as read,
        mock.patch.object(comfy.sd, "load_text_encoder_state_dicts") as build,
    ):
        nodes.NODE_CLASS_MAPPINGS["CLIPLoaderGGUF"]().load_clip(model.name, "qwen_image")
    assert [file.name for file in read.call_args.args] == [model.name, name]
    assert build.call_args.args[2] is comfy.sd.CLIPType.QWEN_IMAGE
