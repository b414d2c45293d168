"""From the names that Diffusers gives layers to the names that they have in ComfyUI's models.

Names are compared with underscores for dots, because kohya's spelling has lost the difference. A name may have a
translation in several families; the caller takes the one that exists.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple


class Place(NamedTuple):
    """A layer, or the part of one that holds what Diffusers keeps separate."""

    layer: str
    start: float | None = None  # first row of the part, in multiples of the part's own height
    swapped: bool = False  # the two halves of the rows change places


def squash(name: str) -> str:
    return name.replace(".", "_")


def _fused(layer: str, *parts: str) -> dict[str, Place]:
    return {part: Place(layer, index) for index, part in enumerate(parts)}


def _qkv(attention: str, layer: str) -> dict[str, Place]:
    return _fused(layer, *(f"{attention}.to_{part}" for part in "qkv"))


def _added_qkv(layer: str) -> dict[str, Place]:
    return _fused(layer, *(f"attn.add_{part}_proj" for part in "qkv"))


def _numbered(theirs: str, ours: str, first: str, second: str) -> dict[str, str]:
    return {f"{theirs}.linear_1": f"{ours}.{first}", f"{theirs}.linear_2": f"{ours}.{second}"}


def _table(*groups: dict[str, str] | dict[str, Place]) -> dict[str, Place]:
    places = {name: Place(to) if isinstance(to, str) else to for group in groups for name, to in group.items()}
    return {squash(name): place._replace(layer=squash(place.layer)) for name, place in places.items()}


def _flux_stream(stream: str, context: str, output: str, added: str) -> dict[str, str]:
    return {
        output: f"{stream}_attn.proj",
        f"norm1{context}.linear": f"{stream}_mod.lin",
        **dict.fromkeys([f"ff{context}.net.0.proj", f"ff{context}.linear_in"], f"{stream}_mlp.0"),
        **dict.fromkeys([f"ff{context}.net.2", f"ff{context}.linear_out"], f"{stream}_mlp.2"),
        f"attn.norm{added}_q": f"{stream}_attn.norm.query_norm",
        f"attn.norm{added}_k": f"{stream}_attn.norm.key_norm",
    }


def _sd3_stream(stream: str, context: str, output: str, added: str) -> dict[str, str]:
    return {
        output: f"{stream}.attn.proj",
        f"norm1{context}.linear": f"{stream}.adaLN_modulation.1",
        f"ff{context}.net.0.proj": f"{stream}.mlp.fc1",
        f"ff{context}.net.2": f"{stream}.mlp.fc2",
        **{f"attn.norm{added}_{part}": f"{stream}.attn.ln_{part}" for part in "qk"},
    }


def _aura_attention(number: int) -> dict[str, str]:
    return {f"attn.to_{part}": f"attn.w{number}{part[0]}" for part in ("q", "k", "v", "out.0")}


def _aura_mlp(theirs: str, ours: str) -> dict[str, str]:
    return {**_numbered(theirs, ours, "c_fc1", "c_fc2"), f"{theirs}.out_projection": f"{ours}.c_proj"}


_IMAGE, _TEXT = ("", "attn.to_out.0", ""), ("_context", "attn.to_add_out", "_added")
_FLUX_DOUBLE = _table(
    _qkv("attn", "img_attn.qkv"), _added_qkv("txt_attn.qkv"), _flux_stream("img", *_IMAGE), _flux_stream("txt", *_TEXT)
)
_FLUX_SINGLE = _table(
    _qkv("attn", "linear1"),
    {"proj_mlp": Place("linear1", 3 / 4)},
    {"attn.to_qkv_mlp_proj": "linear1", "proj_out": "linear2", "attn.to_out": "linear2"},
    {"norm.linear": "modulation.lin", "attn.norm_q": "norm.query_norm", "attn.norm_k": "norm.key_norm"},
)
_SD3 = _table(
    _qkv("attn", "x_block.attn.qkv"),
    _qkv("attn2", "x_block.attn2.qkv"),
    _added_qkv("context_block.attn.qkv"),
    _sd3_stream("x_block", *_IMAGE),
    _sd3_stream("context_block", *_TEXT),
    {"attn2.to_out.0": "x_block.attn2.proj", **{f"attn2.norm_{part}": f"x_block.attn2.ln_{part}" for part in "qk"}},
)
_PIXART = _table(
    _qkv("attn1", "attn.qkv"),
    _fused("cross_attn.kv_linear", "attn2.to_k", "attn2.to_v"),
    {"attn1.to_out.0": "attn.proj", "attn2.to_q": "cross_attn.q_linear", "attn2.to_out.0": "cross_attn.proj"},
    {"ff.net.0.proj": "mlp.fc1", "ff.net.2": "mlp.fc2", "scale_shift_table": "scale_shift_table"},
)
_AURA_DOUBLE = _table(
    _aura_attention(2),
    {**{f"attn.add_{part}_proj": f"attn.w1{part}" for part in "qkv"}, "attn.to_add_out": "attn.w1o"},
    {**_aura_mlp("ff", "mlpX"), **_aura_mlp("ff_context", "mlpC")},
    {"norm1.linear": "modX.1", "norm1_context.linear": "modC.1"},
)
_AURA_SINGLE = _table(_aura_attention(1), _aura_mlp("ff", "mlp"), {"norm1.linear": "modCX.1"})
_LUMINA = _table(
    _qkv("attention", "attention.qkv"),
    {"attention.to_out.0": "attention.out", **{f"attention.norm_{part}": f"attention.{part}_norm" for part in "qk"}},
)
_KREA = _table(
    {f"attn.to_{part}": f"attn.w{part[0]}" for part in ("q", "k", "v", "out", "out.0")},
    {"attn.to_gate": "attn.gate", **{f"ff.{part}": f"mlp.{part}" for part in ("gate", "up", "down")}},
)
_WAN = _table(
    *(
        {f"{theirs}.to_{part}": f"{ours}.{part[0]}" for part in ("q", "k", "v", "out.0")}
        | {f"{theirs}.norm_{part}": f"{ours}.norm_{part}" for part in "qk"}
        for theirs, ours in (("attn1", "self_attn"), ("attn2", "cross_attn"))
    ),
    {f"attn2.add_{part}_proj": f"cross_attn.{part}_img" for part in "kv"},
    {"attn2.norm_added_k": "cross_attn.norm_k_img", "ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2"},
    {"norm2": "norm3", "scale_shift_table": "modulation", "proj_in": "before_proj", "proj_out": "after_proj"},
)
_WAN_OUTSIDE_BLOCKS = _table(
    _numbered("condition_embedder.time_embedder", "time_embedding", "0", "2"),
    _numbered("condition_embedder.text_embedder", "text_embedding", "0", "2"),
    {
        f"condition_embedder.image_embedder.{name}": f"img_emb.proj.{index}"
        for name, index in (("norm1", 0), ("ff.net.0.proj", 1), ("ff.net.2", 3), ("norm2", 4))
    },
    {
        "condition_embedder.time_proj": "time_projection.1",
        "condition_embedder.image_embedder.pos_embed": "img_emb.emb_pos",
    },
    {"proj_out": "head.head", "scale_shift_table": "head.modulation"},
)
_BLOCKS = [  # (their list of blocks, ours, the layers within a block)
    ("transformer_blocks", "double_blocks", _FLUX_DOUBLE),
    ("single_transformer_blocks", "single_blocks", _FLUX_SINGLE),
    ("single_blocks", "single_blocks", _table({"linear1_qkv": Place("linear1", 0)})),
    ("transformer_blocks", "joint_blocks", _SD3),
    ("transformer_blocks", "blocks", _PIXART),
    ("joint_transformer_blocks", "double_layers", _AURA_DOUBLE),
    ("single_transformer_blocks", "single_layers", _AURA_SINGLE),
    *((name, name, _LUMINA) for name in ("layers", "context_refiner", "noise_refiner")),
    ("transformer_blocks", "blocks", _KREA),
    *((f"text_fusion_{name}", f"txtfusion_{name}", _KREA) for name in ("layerwise_blocks", "refiner_blocks")),
    *((name, name, _WAN) for name in ("blocks", "vace_blocks")),
]
_OUTSIDE_BLOCKS = [
    _table(  # UNets
        _numbered("time_embedding", "time_embed", "0", "2"),
        _numbered("add_embedding", "label_emb.0", "0", "2"),
        _numbered("class_embedding", "label_emb.0", "0", "2"),
        {"conv_in": "input_blocks.0.0", "conv_norm_out": "out.0", "conv_out": "out.2"},
    ),
    _table(  # Flux
        _numbered("time_text_embed.timestep_embedder", "time_in", "in_layer", "out_layer"),
        _numbered("time_text_embed.text_embedder", "vector_in", "in_layer", "out_layer"),
        _numbered("time_text_embed.guidance_embedder", "guidance_in", "in_layer", "out_layer"),
        {"x_embedder": "img_in", "context_embedder": "txt_in", "controlnet_x_embedder": "pos_embed_input"},
    ),
    _table(  # SD3, and what Flux and PixArt share with it
        _numbered("time_text_embed.timestep_embedder", "t_embedder.mlp", "0", "2"),
        _numbered("time_text_embed.text_embedder", "y_embedder.mlp", "0", "2"),
        {"pos_embed.proj": "x_embedder.proj", "pos_embed.pos_embed": "pos_embed", "proj_out": "final_layer.linear"},
        {"norm_out.linear": Place("final_layer.adaLN_modulation.1", swapped=True)},
    ),
    _table(  # PixArt
        _numbered("adaln_single.emb.resolution_embedder", "csize_embedder.mlp", "0", "2"),
        _numbered("adaln_single.emb.aspect_ratio_embedder", "ar_embedder.mlp", "0", "2"),
        _numbered("adaln_single.emb.timestep_embedder", "t_embedder.mlp", "0", "2"),
        _numbered("caption_projection", "y_embedder.y_proj", "fc1", "fc2"),
        {"adaln_single.linear": "t_block.1", "scale_shift_table": "final_layer.scale_shift_table"},
        {"caption_projection.y_embedding": "y_embedder.y_embedding"},
    ),
    _table(  # AuraFlow
        _numbered("time_step_proj", "t_embedder.mlp", "0", "2"),
        {"context_embedder": "cond_seq_linear", "pos_embed.proj": "init_x_linear", "proj_out": "final_linear"},
        {"norm_out.linear": Place("modF.1", swapped=True), "pos_embed.pos_embed": Place("positional_encoding")},
    ),
    _table(  # Z-Image
        {f"all_final_layer.2-1.{name}": f"final_layer.{name}" for name in ("linear", "adaLN_modulation.1")},
        {"all_x_embedder.2-1": "x_embedder"},
    ),
    _table(  # Krea 2
        _numbered("time_embed", "tmlp", "0", "2"),
        _numbered("txt_in", "txtmlp", "1", "3"),
        {"img_in": "first", "time_mod_proj": "tproj.1", "final_layer.linear": "last.linear"},
        {"text_fusion.projector": "txtfusion.projector"},
    ),
    _WAN_OUTSIDE_BLOCKS,
]
_RESNET = {
    "norm1": "in_layers_0",
    "conv1": "in_layers_2",
    "time_emb_proj": "emb_layers_1",
    "norm2": "out_layers_0",
    "conv2": "out_layers_3",
    "conv_shortcut": "skip_connection",
}
_VAE = {
    r"mid_block\.resnets\.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"(?<=attn_1\.)(to_(?=[qkv]\.))?(q|k|v)(uery|ey|alue)?\.": r"\2.",
    r"to_out\.0|proj_attn": "proj_out",
    r"(down|up)samplers\.0": r"\1sample",
    "down_blocks": "down",
    "resnets": "block",
    "group_norm": "norm",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
}
_UNET_BLOCK = re.compile(r"(?:(down|up)_blocks_(\d{1,3})|mid_block)_(resnets|attentions|\w+samplers)_(\d{1,3})_(.+)")


def is_unet_block(name: str) -> bool:
    return bool(_UNET_BLOCK.fullmatch(name))


def in_wan(name: str) -> str:
    """Wan's own name for a layer. ComfyUI loads none of Diffusers' names for that family."""
    if (found := re.fullmatch(r"((?:vace_)?blocks_\d+_)(.+)", name)) and found[2] in _WAN:
        return found[1] + _WAN[found[2]].layer
    return _WAN_OUTSIDE_BLOCKS.get(name, Place(name)).layer


def in_vae(name: str, levels: int) -> str:
    """The name that a VAE's tensor has in a checkpoint. Diffusers counts the decoder's levels from the other end."""
    name = re.sub(r"up_blocks\.(\d{1,3})", lambda found: f"up.{levels - 1 - int(found[1])}", name)
    return rewrite(name, _VAE)


def rewrite(name: str, rules: dict) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def translations(name: str, resnets_per_level: int, shape: tuple[int, ...] = ()) -> Iterator[Place]:
    """Where a layer of this name, and of this shape if it is known, would be in each family that has it."""
    if found := _UNET_BLOCK.fullmatch(name):
        side, level, kind, index, leaf = found.groups()
        yield from map(Place, _unet(side, int(level or 0), kind, int(index), leaf, resnets_per_level + 1))
    elif found := re.fullmatch(r"(\D+)_(\d+)_(.+)", name):
        blocks, index, leaf = found.groups()
        # SD3's last block has only a scale and a shift for the text, in the other order.
        last = leaf == "norm1_context_linear" and len(shape) == 2 and shape[0] == 2 * shape[1]
        for theirs, ours, layers in _BLOCKS:
            if blocks == theirs and (place := layers.get(leaf)):
                yield Place(f"{ours}_{index}_{place.layer}", place.start, last and layers is _SD3)
    yield from (table[name] for table in _OUTSIDE_BLOCKS if name in table)


def _unet(side: str | None, level: int, kind: str, index: int, leaf: str, stride: int) -> list[str]:
    if kind == "resnets":
        leaf = _RESNET.get(leaf, leaf)
    if side is None:
        return [f"middle_block_{2 * index if kind == 'resnets' else 1}_{leaf}"]
    if kind == "downsamplers":
        return [f"input_blocks_{stride * (level + 1)}_0_op"]
    if kind == "upsamplers":  # after the block's attention, if it has one
        return [f"output_blocks_{stride * (level + 1) - 1}_{slot}_conv" for slot in (1, 2)]
    number = stride * level + index
    block = f"input_blocks_{number + 1}" if side == "down" else f"output_blocks_{number}"
    return [f"{block}_{0 if kind == 'resnets' else 1}_{leaf}"]
