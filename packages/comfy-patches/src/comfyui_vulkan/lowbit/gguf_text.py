"""Text encoders in llama.cpp's files, under the names and in the form that ComfyUI expects."""

import torch
from torch import Tensor

from comfyui_vulkan.lowbit import gguf_tokenizers
from comfyui_vulkan.lowbit.gguf_file import GGUFFile
from comfyui_vulkan.lowbit.gguf_tensor import FileTensor
from qlinear_op.gguf_names import ARCHITECTURES, has_one_added, original_names, renamed, row_order

Weights = dict[str, Tensor]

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
    stored = file.tensors()
    for key, tensor in stored.items():
        if has_one_added(file.architecture, key):
            stored[key] = tensor - 1
        elif (order := row_order(file.architecture, key, len(tensor), file.get)) is not None:
            stored[key] = tensor.rows(order) if isinstance(tensor, FileTensor) else tensor[order]
    weights = {name: stored[key] for key, name in original_names(file.architecture, stored).items()}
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
    return {prefix + name: stored[key] for key, name in renamed(stored, names | mergers).items()}
