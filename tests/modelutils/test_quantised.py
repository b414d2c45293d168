"""Quantised inputs against their makers' decoders, and the files that `convert` writes against their readers."""

import json

import gguf
import numpy as np
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from modelutils import Compare, Convert, Inspect, LoraApply, LoraExtract, Merge, ModelUtilsError, Prune
from modelutils.maths import slabs

from . import stock
from .samples import change, close, error, pair, same_bytes, weights_like_a_models

LAYER, SHAPE = "blocks.0.proj", (32, 256)
KEY = f"{LAYER}.weight"
LAYOUTS = {
    "float8_e4m3fn": ("TensorCoreFP8Layout", {}),
    "int8_tensorwise": ("TensorWiseINT8Layout", {"convrot": True, "per_channel": True}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "convrot_w4a4": ("TensorCoreConvRotW4A4Layout", {}),
}
# The relative error of ggml 0.12.0's ggml_quantize_chunk, without an importance matrix, on `weights_like_a_models`.
LLAMA_CPP = {
    "normal": {"Q8_0": 0.00537, "Q6_K": 0.01789, "Q5_K": 0.03619, "Q4_K": 0.07140},
    "heavy tails": {"Q8_0": 0.00862, "Q6_K": 0.02595, "Q5_K": 0.04666, "Q4_K": 0.09036},
    "outlier columns": {"Q8_0": 0.00922, "Q6_K": 0.02792, "Q5_K": 0.05128, "Q4_K": 0.10038},
    "positive": {"Q8_0": 0.00288, "Q6_K": 0.01018, "Q5_K": 0.01111, "Q4_K": 0.02216},
}


def settings(**fields):
    return {f"{LAYER}.comfy_quant": torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)}


def write_gguf(path, tensors, kind, architecture="flux"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_head_count(2)
    for key, value in tensors.items():
        stored = kind if value.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(key, gguf.quantize(value.numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_gguf(path):
    """By the gguf package, as ComfyUI-GGUF does: the values, and the name of each one's type."""
    reader, values = gguf.GGUFReader(path), {}
    for tensor in reader.tensors:
        noted = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = noted.contents() if noted else tensor.shape[::-1].tolist()
        values[tensor.name] = torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type))).view(shape)
    return values, {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}, reader


@pytest.fixture(params=[*LAYOUTS, "asym_w4a8_int8", "Q8_0", "Q4_0", "Q5_1"])
def packed(request, save, tmp_path):
    """A quantised file, and the weight that it stands for."""
    name, weight, rest = request.param, torch.randn(SHAPE), {"norm.weight": torch.ones(3)}
    if name in LAYOUTS:
        layout, options = LAYOUTS[name]
        quantised = QuantizedTensor.from_float(weight, layout, **options)
        stored = quantised.state_dict(KEY) | settings(format=name, convrot="convrot" in options)
        return save(stored | rest), quantised.dequantize()
    if name == "asym_w4a8_int8":
        codes, scales, rows = torch.randint(16, SHAPE), torch.randint(1, 9, (32, 16)).float(), torch.rand(32) / 50
        stored = {KEY: (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), f"{KEY}_s_channel": rows}
        stored[f"{KEY}_s_rel"] = scales.to(torch.float8_e4m3fn).view(torch.uint8)
        rotated = ((codes - 8) * scales.repeat_interleave(16, 1) * rows[:, None]).view(-1, 4)
        weight = (rotated @ (0.5 - torch.eye(4).flip(0))).view(SHAPE)
        return save(stored | settings(format=name, convrot_groupsize=4) | rest), weight
    path = write_gguf(tmp_path / "model.gguf", {KEY: weight} | rest, gguf.GGMLQuantizationType[name])
    return path, read_gguf(path)[0][KEY]


def test_every_format_is_an_input_to_every_tool(packed, save, run, tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "_CPU_SLAB", 3000)
    path, weight = packed
    lora = pair(shape=SHAPE)
    tuned = save({KEY: weight + change(lora).float(), "norm.weight": torch.ones(3)})
    decoded = run(Convert(path, dtype="fp32"))
    assert decoded.keys() == {KEY, "norm.weight"} and "decoded from" in str(decoded.report)
    close(decoded[KEY], weight)
    for merged in (run(Merge(path, tuned)), run(Merge(tuned, path))):
        assert merged.keys() == decoded.keys() and "decoded from" in str(merged.report)
        close(merged[KEY], weight + change(lora) / 2)
    assert run(Merge(path, path))[KEY].dtype == torch.bfloat16
    close(change(run(LoraExtract(tuned, path, rank=2)), f"diffusion_model.{LAYER}"), change(lora), 1e-4)
    assert not Compare(path, decoded.path).run().notes and "quantised model" in str(Inspect(path).run())
    assert error(run(Convert(run(Convert(path, dtype="int8")).path, dtype="fp32"))[KEY], weight) < 0.012
    Convert(path, dtype="q8_0").run(tmp_path / "again.gguf")
    assert error(read_gguf(tmp_path / "again.gguf")[0][KEY], weight) < 0.007
    kept = run(Merge(path, tuned, exclude="proj"))
    assert error(run(Convert(kept.path, dtype="fp32"))[KEY], weight) < 0.003


@pytest.mark.parametrize("architecture", ["qwen3", "llama", "gemma2"])
def test_a_gguf_text_encoder_is_read_as_it_was_before_llama_cpp_converted_it(architecture, run, tmp_path):
    weight, norm = torch.randint(-127, 128, SHAPE).float().index_fill(1, torch.arange(0, 256, 32), 127), torch.ones(3)
    paired = weight.view(2, 2, 8, -1).transpose(1, 2).reshape(SHAPE) if architecture == "llama" else weight
    stored = {"token_embd.weight": weight, "blk.0.attn_q.weight": paired}
    stored["output_norm.weight"] = norm + (architecture == "gemma2")
    path = write_gguf(tmp_path / "text.gguf", stored, gguf.GGMLQuantizationType.Q8_0, architecture)
    decoded = run(Convert(path, dtype="fp32"))
    for name, value in {"embed_tokens": weight, "layers.0.self_attn.q_proj": weight, "norm": norm}.items():
        same_bytes(decoded[f"model.{name}.weight"], value)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_what_cannot_be_done_to_a_gguf_file_is_refused(save, run, tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    path = write_gguf(tmp_path / "model.gguf", {KEY: torch.randn(SHAPE), "norm.weight": torch.ones(3)}, kind)
    for tool in (Prune(path, discard="norm"), LoraApply(path, [save(pair(shape=SHAPE))], requantize=True)):
        with pytest.raises(ModelUtilsError, match="modelutils convert"):
            run(tool)
    with pytest.raises(ModelUtilsError, match="language model of the kind flux"):
        run(Convert(write_gguf(tmp_path / "t5.gguf", {"token_embd.weight": torch.randn(SHAPE)}, kind)))
    with pytest.raises(ModelUtilsError, match=r"must end in \.gguf"):
        run(Convert(path, dtype="Q4_K"))
    with pytest.raises(ModelUtilsError, match="too large for Q4_K"):
        Convert(save({KEY: torch.randn(SHAPE) * 1e9}), dtype="Q4_K").run(tmp_path / "huge.gguf")
    with pytest.raises(ModelUtilsError, match=f"{KEY} in nan.gguf decodes to NaN"):
        run(Convert(write_gguf(tmp_path / "nan.gguf", {KEY: torch.full(SHAPE, torch.inf)}, kind)))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelUtilsError, match="cut short"):
        run(Convert(path))


@pytest.mark.parametrize("name", LLAMA_CPP["normal"])
def test_gguf_is_as_exact_as_llama_cpps(name, save, tmp_path):
    model = {f"blocks.0.{kind}.weight": weights_like_a_models(kind) for kind in LLAMA_CPP}
    edges = {"blocks.0.zero.weight": torch.zeros(SHAPE), "blocks.0.flat.weight": torch.full(SHAPE, -0.3)}
    report = Convert(save(model | edges), dtype=name).run(tmp_path / "small.gguf")
    values, types, _ = read_gguf(tmp_path / "small.gguf")
    assert set(types.values()) == {name}
    for (key, weight), theirs in zip(model.items(), LLAMA_CPP.values(), strict=True):
        lost, whole = report.residuals["quantisation error"][key]
        assert (lost / whole) ** 0.5 == pytest.approx(error(values[key], weight), rel=1e-3)
        assert error(values[key], weight) < 1.02 * theirs[name]
    for key, weight in edges.items():
        close(values[key], weight, 1e-3)


def test_a_gguf_file_holds_the_diffusion_model_as_comfyui_gguf_expects(save, tmp_path):
    wan = {key: value.bfloat16() for key, value in stock.model("WAN21_I2V").checkpoint.items()}
    source = save(wan | {"vae.decoder.weight": torch.ones(3)}, {"config": "{}"})
    report = Convert(source, dtype="Q5_K", exclude="cross_attn.o").run(tmp_path / "wan.gguf")
    values, types, reader = read_gguf(tmp_path / "wan.gguf")
    assert {f"model.diffusion_model.{key}" for key in values} == wan.keys() and "vae.decoder.weight" in str(report)
    assert all(error(value, wan[f"model.diffusion_model.{key}"]) < 0.04 for key, value in values.items())
    assert [reader.get_field(name).contents() for name in ("general.architecture", "config")] == ["wan", "{}"]
    assert max(len(tensor.shape) for tensor in reader.tensors) <= 4
    expected = {"ffn.2.weight": "Q5_K", "ffn.0.weight": "Q8_0", "cross_attn.o.weight": "BF16", "modulation": "F32"}
    assert {name: types[f"blocks.0.{name}"] for name in expected} == expected


def test_int8_convrot_is_comfy_kitchens_and_beats_plain_int8_on_outliers(save, run):
    weight = weights_like_a_models("outlier columns").float()
    plain, rotated = (run(Convert(save({KEY: weight}), dtype=dtype)) for dtype in ("int8", "int8-convrot"))
    theirs = QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", convrot=True, per_channel=True).state_dict(KEY)
    assert (rotated[KEY] != theirs[KEY]).float().mean() < 1e-3
    close(rotated[f"{KEY}_scale"], theirs[f"{KEY}_scale"])
    assert rotated.report.error("quantisation error") < plain.report.error("quantisation error") / 3
    with pytest.raises(ModelUtilsError, match="nothing to quantise"):
        run(Convert(rotated.path, dtype="int8-convrot"))
    same_bytes(run(Merge(rotated.path, save({KEY: weight}), exclude="proj"))[KEY], rotated[KEY])
