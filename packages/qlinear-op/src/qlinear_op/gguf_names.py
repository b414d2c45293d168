"""How llama.cpp's converter renames and rearranges a text encoder's tensors, to be undone by whoever reads them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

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


def renamed(keys: Iterable[str], modules: Mapping[str, str]) -> dict[str, str]:
    """The new name of each key, without those that ComfyUI has no place for, such as T5's decoder's."""
    names = {}
    for key in keys:
        module, _, role = key.rpartition(".")
        numbered = r"(?<=\.)\d+\b"
        if name := modules.get(module) or modules.get(re.sub(numbered, "{}", module)):
            names[key] = f"{name.format(*re.findall(numbered, module))}.{role}"
    return names


def original_names(architecture: str, keys: Collection[str]) -> dict[str, str]:
    modules = ARCHITECTURES[architecture]
    return renamed(keys, _UNGATED_T5 if modules is _T5 and "enc.blk.0.ffn_gate.weight" not in keys else modules)


def has_one_added(architecture: str, key: str) -> bool:
    """The converter adds to Gemma's norms the one that the model would add."""
    return ARCHITECTURES[architecture] is _GEMMA and key.endswith("norm.weight")


def row_order(architecture: str, key: str, rows: int, field: Callable[[str], Any]) -> Tensor | None:
    """llama.cpp stores each row of a head beside the one that it is rotated with; ComfyUI keeps the halves apart."""
    if architecture not in ("llama", "mistral3") or not (match := re.fullmatch(r"blk\.\d+\.attn_([qk])\.\w+", key)):
        return None
    heads = f"{architecture}.attention.head_count"
    return torch.arange(rows).view((match[1] == "k" and field(f"{heads}_kv")) or field(heads), -1, 2).mT.flatten()
