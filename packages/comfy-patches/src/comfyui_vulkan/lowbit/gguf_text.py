"""Text encoders in llama.cpp's files, under the names and in the form that ComfyUI expects."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from comfyui_vulkan.lowbit import gguf_tokenizers
from comfyui_vulkan.lowbit.gguf_file import GGUFFile
from comfyui_vulkan.lowbit.gguf_tensor import FileTensor

Weights = dict[str, Tensor]

# From llama.cpp's name of a module to ComfyUI's. {} stands for the block's number.
_T5 = {
    "token_embd": "shared",
    "enc.output_norm": "encoder.final_layer_norm",
    "enc.blk.{}.attn_norm": "encoder.block.{}.layer.0.layer_norm",
    "enc.blk.{}.attn_rel_b": "encoder.block.{}.layer.0.SelfAttention.relative_attention_bias",
    **{f"enc.blk.{{}}.attn_{part}": f"encoder.block.{{}}.layer.0.SelfAttention.{part}" for part in "qkvo"},
    "enc.blk.{}.ffn_norm": "encoder.block.{}.layer.1.layer_norm",
    "enc.blk.{}.ffn_gate": "encoder.block.{}.layer.1.DenseReluDense.wi_0",
    "enc.blk.{}.ffn_up": "encoder.block.{}.layer.1.DenseReluDense.wi_1",
    "enc.blk.{}.ffn_down": "encoder.block.{}.layer.1.DenseReluDense.wo",
}
_UNGATED_T5 = _T5 | {"enc.blk.{}.ffn_up": "encoder.block.{}.layer.1.DenseReluDense.wi"}
_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    **{f"blk.{{}}.attn_{part}": f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"},
    **{f"blk.{{}}.attn_{part}_norm": f"model.layers.{{}}.self_attn.{part}_norm" for part in "qk"},
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    **{f"blk.{{}}.ffn_{part}": f"model.layers.{{}}.mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_GEMMA = _LLAMA | {
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "blk.{}.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}
ARCHITECTURES = {
    **dict.fromkeys(("t5", "t5encoder"), _T5),
    **dict.fromkeys(("llama", "mistral3", "qwen2", "qwen2vl", "qwen3", "qwen3vl"), _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3"), _GEMMA),
}

_VISION = {
    "v.patch_embd": "patch_embed.proj",
    "v.blk.{}.ln1": "blocks.{}.norm1",
    "v.blk.{}.ln2": "blocks.{}.norm2",
    "v.blk.{}.attn_qkv": "blocks.{}.attn.qkv",
    "v.blk.{}.attn_out": "blocks.{}.attn.proj",
}
_QWEN25_VISION = _VISION | {
    **{f"v.blk.{{}}.ffn_{part}": f"blocks.{{}}.mlp.{part}_proj" for part in ("gate", "up", "down")},
    "v.post_ln": "merger.ln_q",
    "mm.{}": "merger.mlp.{}",
}
_QWEN3_VISION = _VISION | {
    "v.position_embd": "pos_embed",
    "v.blk.{}.ffn_up": "blocks.{}.mlp.linear_fc1",
    "v.blk.{}.ffn_down": "blocks.{}.mlp.linear_fc2",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
# By the language model's architecture: the type of its projector, where ComfyUI looks for it, and its names.
TOWERS = {
    "qwen2vl": ("qwen2.5vl_merger", "visual.", _QWEN25_VISION),
    "qwen3vl": ("qwen3vl_merger", "model.visual.", _QWEN3_VISION),
}


def text_encoder(file: GGUFFile, vision: GGUFFile | None = None) -> Weights:
    """`vision` is the mmproj file, which llama.cpp keeps apart. It is passed over if the model has no use for one."""
    if file.architecture not in ARCHITECTURES:
        raise ValueError(
            f"{file.name} holds a model of the kind {file.architecture!r}. "
            f"A text encoder must be one of {', '.join(ARCHITECTURES)}."
        )
    stored, names = file.tensors(), ARCHITECTURES[file.architecture]
    if names is _T5 and "enc.blk.0.ffn_gate.weight" not in stored:
        names = _UNGATED_T5
    if names is _GEMMA:  # the converter adds the one that the model would add
        stored |= {key: tensor - 1 for key, tensor in stored.items() if key.endswith("norm.weight")}
    if file.architecture in ("llama", "mistral3"):
        heads = {"q": f"{file.architecture}.attention.head_count", "k": f"{file.architecture}.attention.head_count_kv"}
        for key, tensor in stored.items():
            if match := re.fullmatch(r"blk\.\d+\.attn_([qk])\.\w+", key):
                stored[key] = _unpaired(tensor, file.get(heads[match[1]]) or file.get(heads["q"]))
    weights = _renamed(stored, names)
    if file.architecture in TOWERS and vision:
        weights |= _vision_tower(vision, file)
    elif file.architecture == "qwen3vl":
        raise ValueError(
            f"ComfyUI knows Qwen3-VL by its vision part. Put the mmproj file of {file.name} beside it and name that "
            "after it, or choose it in Load GGUF Text Encoder."
        )

    # ComfyUI builds a text encoder in the dtype of its norms, which llama.cpp widens to fp32.
    dense = {tensor.dtype for tensor in weights.values() if not isinstance(tensor, FileTensor)}
    dtype = torch.bfloat16 if torch.bfloat16 in dense else torch.float16
    weights |= {key: tensor.to(dtype) for key, tensor in weights.items() if tensor.dim() == 1}
    return weights | gguf_tokenizers.embedded(file)


def _renamed(stored: Weights, names: Mapping[str, str]) -> Weights:
    """Without the tensors that ComfyUI has no place for, such as T5's decoder."""
    weights = {}
    for key, tensor in stored.items():
        module, _, role = key.rpartition(".")
        numbered = r"(?<=\.)\d+\b"
        if name := names.get(module) or names.get(re.sub(numbered, "{}", module)):
            weights[f"{name.format(*re.findall(numbered, module))}.{role}"] = tensor
    return weights


def _unpaired(tensor: Tensor, heads: int) -> Tensor:
    """llama.cpp stores each row of a head beside the one that it is rotated with; ComfyUI keeps the halves apart."""
    order = torch.arange(len(tensor)).view(heads, -1, 2).mT.flatten()
    return tensor.rows(order) if isinstance(tensor, FileTensor) else tensor[order]


def _vision_tower(file: GGUFFile, language: GGUFFile) -> Weights:
    projector, prefix, names = TOWERS[language.architecture]
    if file.get("clip.projector_type") != projector:
        raise ValueError(f"{file.name} is not the mmproj file of {language.name}: it has no {projector}.")
    stored = {
        key: tensor.as_weight(torch.float16).dequantize() if isinstance(tensor, FileTensor) else tensor
        for key, tensor in file.tensors().items()
    }
    stored["v.patch_embd.weight"] = torch.stack([stored.pop(f"v.patch_embd.weight{end}") for end in ("", ".1")], 2)
    for key in [key for key in stored if ".attn_q." in key]:
        parts = [stored.pop(key.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        stored[key.replace("attn_q", "attn_qkv")] = torch.cat(parts)
    tapped = sorted({int(key.split(".")[2]) for key in stored if key.startswith("v.deepstack.")})
    mergers = {
        f"v.deepstack.{block}.{part}": f"deepstack_merger_list.{place}.{name}"
        for place, block in enumerate(tapped)
        for part, name in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"))
    }
    return {prefix + key: tensor for key, tensor in _renamed(stored, names | mergers).items()}
