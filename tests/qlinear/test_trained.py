"""What int8 arithmetic adds to a layer's error, on trained models and the activations that they really get.

CI takes a few layers of the two smallest. TRAINED_ALL=1 takes every fifth layer of all four; `-s` prints the figures.
"""

import os
import statistics
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from comfy_kitchen.backends import eager
from comfy_kitchen.tensor import QuantizedTensor
from PIL import Image

from modelutils.maths import blocks
from qlinear.test_int8 import multiplied
from qlinear_op import Packed

pytestmark = pytest.mark.network

EVERYTHING = bool(os.environ.get("TRAINED_ALL"))
MODELS = {"facebook/dinov2-small": "AutoModel", "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModel"}
if EVERYTHING:
    MODELS |= {"google/vit-base-patch16-224": "AutoModel", "google/flan-t5-base": "T5EncoderModel"}
TOKENS, OUTPUTS = 64, 64


def layers_with_inputs(name):
    model, found = getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32), []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda layer, inputs, _: found.append((inputs[0][0], layer.weight.data)))
    comfyui = Path(os.environ["COMFYUI_PATH"])
    if model.main_input_name == "pixel_values":
        picture = Image.open(comfyui / "input/example.png").convert("RGB").resize((224, 224))
        model(torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1)
    else:
        text = (comfyui / "LICENSE").read_text()[400:2000]
        model(transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :TOKENS])
    chosen = [(x[:TOKENS], weight[:OUTPUTS]) for x, weight in found if x.dim() == 2]
    return chosen[:: 5 if EVERYTHING else 11]


def errors_of_a_layer(x, weight):
    """By format: the error in int8 arithmetic, and then without it or, for an int8 file, in ComfyUI's own."""
    source, (n, k) = x.bfloat16(), weight.shape
    expected = source.double() @ weight.double().T

    def error(result):
        return ((result.double() - expected).norm(dim=1) / expected.norm(dim=1)).mean().item()

    def in_int8(packed):
        result, launches = multiplied(source, packed)
        assert launches["int8 linear"] == 1
        return error(result)

    scale = weight.abs().max() / 448
    files = {"16 bits": Packed(weight.bfloat16(), "plain", n, k)}
    files["fp8"] = Packed((weight / scale).to(torch.float8_e4m3fn), "plain", n, k, scale[None])
    for name in ("Q5_1", "Q4_0"):
        files[name] = Packed(
            torch.from_numpy(gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[name])), name, n, k
        )
    if k % 256 == 0:  # the finest format that `auto` takes
        files["Q6_K"] = Packed(blocks.encode(weight, "Q6_K")[0], "Q6_K", n, k)
    for name, packed in files.items():
        yield name, in_int8(packed), error(multiplied(source, packed, exact=True)[0])
    for name, group in {"int8": 0, "ConvRot": 64 if k % 256 else 256}.items():
        options = {"convrot": bool(group), "convrot_groupsize": group}
        stored = QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", per_channel=True, **options)
        codes, scales = stored._qdata, stored.params.scale
        stock = eager.int8_linear(source, codes, scales, None, torch.bfloat16, **options)
        yield name, in_int8(Packed(codes, "plain", n, k, scales, rotation=group)), error(stock)


@pytest.mark.parametrize("name", MODELS)
@torch.inference_mode()
def test_int8_adds_little_to_a_files_own_error(open_device, name):
    open_device(VKRT_INT8="always", VKRT_VALIDATE="0")
    errors = defaultdict(list)
    for layer in layers_with_inputs(name):
        for form, *pair in errors_of_a_layer(*layer):
            errors[form].append(pair)
    medians = {form: [statistics.median(each) for each in zip(*pairs, strict=True)] for form, pairs in errors.items()}
    print(name, *(f"{form}: {ours:.2%} against {other:.2%}" for form, (ours, other) in medians.items()), sep="\n  ")
    assert medians.pop("16 bits")[0] <= 0.012
    for form, (ours, other) in medians.items():
        assert ours <= other * (1.1 if form in ("int8", "ConvRot") else 1.25), form
