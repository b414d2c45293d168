"""Low-bit models from their files, with and without adapters. One process of ComfyUI serves all the checks."""

import pytest

from lowbit import diffusion, node_pack, published, text
from models.sides import Side


@pytest.fixture(scope="module")
def comfyui():
    """Runs a function in a patched ComfyUI that computes in fp32, under VKRT_STRICT=1."""
    with Side("matrix", "--force-fp32") as side:
        yield lambda function, *arguments: side.submit(function, *arguments).result()


@pytest.mark.parametrize(
    ("name", "share"),
    [
        *[(name, 0.51) for name in ("e4m3", "e5m2")],
        *[
            (name, 0.55)
            for name in ("scaled e4m3", "scaled e5m2", "old scaled_fp8", "int8", "int8 rows", "int8 convrot")
        ],
        ("mxfp8", 0.57),
        ("nvfp4", 0.32),
        ("w4a4", 0.3),
        ("Q8_0+Q4_0+Q4_1+Q5_0+Q5_1", 0.45),
        ("Q2_K+Q3_K+Q4_K+Q5_K+Q6_K", 0.35),
        ("Q4_K+IQ4_NL+IQ4_XS", 0.32),
        ("Q4_K+BF16+MXFP4", 2),
    ],
)
def test_a_file_runs_packed(comfyui, tmp_path, name, share):
    """`share` is the most memory that it may take, of what 16-bit weights would."""
    comfyui(diffusion.runs_packed, tmp_path, name, share)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        *[(name, "lora") for name in ("e4m3", "int8 convrot", "nvfp4", "Q4_K", "dense")],
        ("scaled e4m3", "lora lora"),
        ("scaled e4m3", "dora"),
        ("e4m3", "loha"),
        ("Q4_K", "lokr lora"),
    ],
)
def test_an_adapter_gives_one_result_wherever_the_layer_is_and_leaves_no_trace(comfyui, tmp_path, name, kinds):
    comfyui(diffusion.takes_an_adapter, tmp_path, name, kinds.split())


@pytest.mark.parametrize("name", ["e4m3", "Q4_K"])
def test_a_hook_adds_to_a_lora_and_leaves_no_trace(comfyui, tmp_path, name):
    comfyui(diffusion.takes_a_hook, tmp_path, name)


@pytest.mark.parametrize("name", ["e4m3", "Q8_0"])
def test_a_lora_on_a_convolution(comfyui, tmp_path, name):
    comfyui(diffusion.patches_a_convolution, tmp_path, name)


@pytest.mark.slow
def test_fp16_on_matrix_units(comfyui, tmp_path):
    comfyui(diffusion.computes_in_fp16, tmp_path, "int8 rows")


@pytest.mark.parametrize("name", ["int8 rows", "Q4_K"])
def test_saving_keeps_a_lora_or_is_refused(comfyui, tmp_path, name):
    comfyui(diffusion.saves_with_its_lora, tmp_path, name)


def test_gguf_models_merge(comfyui, tmp_path):
    comfyui(diffusion.takes_a_merge, tmp_path, "Q4_K")


@pytest.mark.parametrize("name", ["int8", "int8 rows", "int8 convrot", "awq"])
def test_kitchen_tensors_and_their_transposes(comfyui, name):
    comfyui(diffusion.multiplies_kitchen_tensors, name)


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        *[(name, "VulkanGGUFTextEncoderLoader") for name in ("e4m3", "old scaled_fp8", "int8 convrot", "Q8_0+Q4_K")],
        ("Q8_0", "DualCLIPLoaderGGUF"),
        ("Q8_0", "DualCLIPLoader"),
    ],
)
@pytest.mark.slow
def test_a_text_encoder_with_and_without_a_lora(comfyui, tmp_path, name, loader):
    comfyui(text.encodes_for_flux, tmp_path, name, loader)


@pytest.mark.parametrize(
    ("architecture", "model"),
    [
        ("llama", "Llama2"),
        ("qwen2vl", "Qwen25_3B"),
        ("qwen3", "Qwen3_4B"),
        ("qwen3", "Qwen3_8B"),
        ("gemma3", "Gemma3_4B"),
    ],
)
@pytest.mark.slow
def test_language_models_from_gguf(comfyui, tmp_path, architecture, model):
    comfyui(text.generates_logits, tmp_path, architecture, model)


@pytest.mark.parametrize("architecture", ["qwen2vl", "qwen3vl"])
def test_vision_towers_from_gguf(comfyui, tmp_path, architecture):
    comfyui(text.reads_a_vision_tower, tmp_path, architecture)


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_sentencepiece_from_gguf(comfyui, tmp_path, kind):
    comfyui(text.rebuilds_sentencepiece, tmp_path, kind)


@pytest.mark.parametrize(
    "check", [text.rebuilds_tekken, text.refuses_pictures_without_a_tower, text.refuses_the_wrong_file]
)
def test_gguf_files(comfyui, tmp_path, check):
    comfyui(check, tmp_path)


@pytest.mark.parametrize("architecture", ["qwen-image", "zimage", "sdxl", "wan", "sd3", "krea2"])
def test_a_file_as_stable_diffusion_cpp_writes_it(comfyui, tmp_path, architecture):
    comfyui(published.loads_ggml_shapes, tmp_path, architecture)


@pytest.mark.parametrize("names", ["Q4_K", "Q4_K+Q4_K+Q6_K+F16"])
def test_a_file_under_diffusers_names(comfyui, tmp_path, names):
    comfyui(published.loads_diffusers_names, tmp_path, names.split("+"))


@pytest.mark.parametrize("name", ["e4m3", "scaled e4m3", "Q8_0", "dense"])
@pytest.mark.slow
def test_a_lora_that_widens_a_layer(comfyui, tmp_path, name):
    comfyui(published.takes_a_control_lora, tmp_path, name)


@pytest.mark.parametrize("check", [published.loads_by_any_node, published.finds_the_mmproj_file])
def test_workflows_from_elsewhere(comfyui, tmp_path, check):
    comfyui(check, tmp_path)


@pytest.mark.parametrize("name", ["Q5_0", "Q6_K"])
def test_the_gguf_node_packs_technique(comfyui, name):
    comfyui(node_pack.unpacks_with_tensor_operators, name)
