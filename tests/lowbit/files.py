"""Writes low-bit files as their usual tools do. Each writer returns the values that the file stands for."""

import json

import gguf
import torch
from safetensors.torch import save_file

from qlinear.samples import E4M3, E5M2, gguf_blocks

# By name: ComfyUI's description of the layer, and the options of comfy-kitchen's quantiser.
LAYERS = {
    "scaled e4m3": ({"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
    "scaled e5m2": ({"format": "float8_e5m2"}, {"scale": "recalculate"}),
    "int8": ({"format": "int8_tensorwise"}, {}),
    "int8 rows": ({"format": "int8_tensorwise"}, {"per_channel": True}),
    "int8 convrot": ({"format": "int8_tensorwise", "convrot": True}, {"per_channel": True, "convrot": True}),
    "mxfp8": ({"format": "mxfp8"}, {}),
    "nvfp4": ({"format": "nvfp4"}, {}),
    "w4a4": ({"format": "convrot_w4a4"}, {}),
}
PLAIN = {"e4m3": E4M3, "e5m2": E5M2}


def is_packed(key, tensor):
    """As in published files, the layers by whose width ComfyUI detects a model are left alone."""
    return key.endswith(".weight") and tensor.dim() == 2 and tensor.shape[1] % 256 == 0 and "_in." not in key


def write_safetensors(path, weights, name):
    from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

    stored, values = {key: tensor.clone() for key, tensor in weights.items()}, dict(weights)
    if name in PLAIN:
        stored = {key: tensor.to(PLAIN[name]) for key, tensor in weights.items()}
        values = {key: tensor.float() for key, tensor in stored.items()}
    elif name != "dense":
        description, options = LAYERS["scaled e4m3" if name == "old scaled_fp8" else name]
        layout = QUANT_ALGOS[description["format"]]["comfy_tensor_layout"]
        for key in [key for key, tensor in weights.items() if is_packed(key, tensor)]:
            quantised, layer = QuantizedTensor.from_float(weights[key], layout, **options), key.removesuffix("weight")
            values[key] = quantised.dequantize()
            stored |= quantised.state_dict(key)
            if name == "old scaled_fp8":
                stored |= {f"{layer}scale_weight": stored.pop(f"{key}_scale"), "scaled_fp8": torch.zeros(2, dtype=E4M3)}
            else:
                stored[f"{layer}comfy_quant"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
    save_file(stored, path)
    return values


def quantised(tensor, name):
    """The gguf package makes no K-quants or IQ4, so those are random blocks of about the same size of value."""
    kind = gguf.GGMLQuantizationType[name]
    if not name.endswith(("_K", "_NL", "_XS")):
        return gguf.quantize(tensor.numpy(), kind)
    spread = gguf.dequantize(gguf_blocks(name, *tensor.shape, unit=1.0).numpy(), kind).std()
    return gguf_blocks(name, *tensor.shape, unit=float(tensor.std() / spread)).numpy()


def write_gguf(path, weights, names, architecture, fields=None, packs=None):
    """Matrices take the formats in `names` in turn. `fields` maps a method of the writer to its argument."""
    writer, values, count = gguf.GGUFWriter(path, architecture or "none"), dict(weights), 0
    if architecture is None:  # as from stable-diffusion.cpp
        writer.kv_data[0].clear()
    for method, value in (fields or {}).items():
        getattr(writer, f"add_{method}")(value)
    for key, tensor in weights.items():
        if not (packs or is_packed)(key, tensor):
            writer.add_tensor(key, tensor.contiguous().numpy())
            continue
        name, count = names[count % len(names)], count + 1
        if tensor.dim() > 2:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(tensor.shape))
            tensor = tensor.reshape(-1, 256)
        data, kind = quantised(tensor, name), gguf.GGMLQuantizationType[name]
        writer.add_tensor(key, data, raw_dtype=kind)
        values[key] = torch.from_numpy(gguf.dequantize(data, kind).copy()).float().view(weights[key].shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
