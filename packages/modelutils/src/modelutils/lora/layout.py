"""The layers of a model file under the names that ComfyUI gives them once loaded, which is what LoRAs address."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from modelutils.lora.diffusers import is_unet_block, squash, translations
from modelutils.lora.keys import Shape
from modelutils.storage.lowbit import bundles
from modelutils.storage.source import Source

Target = tuple[str, str, bool]  # component, layer name with underscores, whether it is the bias
DIFFUSION, OTHER_TEXT = "diffusion", "text"  # components; the CLIP encoders go by their own names
CLIPS = ("clip_l", "clip_g", "clip_h")
_WRAPPERS = ("model.diffusion_model.", "diffusion_model.", "model.model.", "net.", "model.")
_NOT_DIFFUSION = re.compile(r"(first_stage_model|vae|cond_stage_model|conditioner|text_encoders?|model_ema)\.")
_DIFFUSERS = re.compile(r"down_blocks\.|(single|joint)_transformer_blocks\.|pos_embed\.proj\.|all_x_embedder\.")
_TEXT_ENCODER = re.compile(
    r"text_model\.encoder\.|transformer\.resblocks\.|encoder\.block\.|model\.(language_model\.)?embed_tokens\."
)
_ENCODER_PREFIX = re.compile(
    r"(?:cond_stage_model|conditioner\.embedders\.\d)\.(?:transformer|model)\.|text_encoders?\.(\w+)\.transformer\."
)
_OPEN_CLIP = {
    r"^transformer\.resblocks\.": "text_model.encoder.layers.",
    r"^(?=(encoder|embeddings|final_layer_norm)\.)": "text_model.",
    r"^token_embedding": "text_model.embeddings.token_embedding",
    r"^positional_embedding$": "text_model.embeddings.position_embedding.weight",
    r"^ln_final": "text_model.final_layer_norm",
    r"\.ln_(\d)\.": r".layer_norm\1.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
    r"\.attn\.": ".self_attn.",
}
_LANGUAGE_MODEL = {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."}
_UNLOADED_TEXT = ("lm_head.", "decoder.", "encoder.embed_tokens.")
HUNYUAN = {  # HunyuanVideo's own names, which its files and many of its LoRAs keep
    r"(_mod|modulation)([._])linear\b": r"\1\2lin",
    r"_attn_(qkv|proj)\b": r"_attn.\1",
    r"(_attn_|\.)q_norm\b": lambda found: found[1].replace("n_", "n.") + "norm.query_norm",
    r"(_attn_|\.)k_norm\b": lambda found: found[1].replace("n_", "n.") + "norm.key_norm",
    r"(_in|\.t_embedder)\.mlp\.0\b|(c_embedder)\.linear_1\b": r"\1\2.in_layer",
    r"(_in|\.t_embedder)\.mlp\.2\b|(c_embedder)\.linear_2\b": r"\1\2.out_layer",
    r"mlp([._])fc1\b": r"mlp\g<1>0",
    r"mlp([._])fc2\b": r"mlp\g<1>2",
}


def rewrite(name: str, rules: dict) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class Parameter:
    """A weight or bias of the loaded model, and where it lies in the file."""

    component: str
    layer: str
    bias: bool
    root: str  # of LoRA keys that ComfyUI loads for it
    key: str
    shape: Shape
    start: int | None = None  # OpenCLIP keeps q, k and v in one tensor
    transposed: bool = False

    @property
    def name(self) -> str:
        return f"{self.root}.bias" if self.bias else self.root

    @property
    def target(self) -> Target:
        return self.component, squash(self.layer), self.bias

    def within(self, stored: Tensor) -> Tensor:
        """A view of it in the file's tensor."""
        if self.start is not None:
            return stored[self.start : self.start + self.shape[0]]
        return stored.T if self.transposed else stored


class Layout:
    """A checkpoint, a diffusion model or a text encoder."""

    def __init__(self, source: Source) -> None:
        self.source = source
        keys = list(bundles(source))
        self.in_diffusers_names = any(map(_DIFFUSERS.match, keys))
        self.parameters = list(self._parameters(keys))
        self.components = {parameter.component for parameter in self.parameters}
        self.index = {parameter.target: parameter for parameter in self.parameters}
        first = re.compile(r"input_blocks\.(\d+)\.0\.op$|down_blocks\.0\.resnets\.(\d+)\.conv1$")
        found = [match for parameter in self.parameters if (match := first.match(parameter.layer))]
        samplers = [int(match[1]) - 1 for match in found if match[1]]
        self.resnets_per_level = min(samplers) if samplers else max((int(match[2]) + 1 for match in found), default=2)
        if self.in_diffusers_names:  # LoRAs in ComfyUI's own names fit such a file too
            for (component, name, bias), parameter in list(self.index.items()):
                for place in translations(name, self.resnets_per_level):
                    if place.start is None and not place.swapped:
                        self.index.setdefault((component, place.layer, bias), parameter)

    def _parameters(self, keys: Sequence[str]) -> Iterator[Parameter]:
        if any(map(_TEXT_ENCODER.match, keys)):
            yield from self._encoder("", "", keys)
            return
        encoders = {match[0]: match[1] for key in keys if (match := _ENCODER_PREFIX.match(key))}
        for prefix, name in encoders.items():
            yield from self._encoder(prefix, name, [key for key in keys if key.startswith(prefix)])
        wrapper = next((prefix for prefix in _WRAPPERS if any(key.startswith(prefix) for key in keys)), "")
        hunyuan = any("txt_in.individual_token_refiner." in key for key in keys)
        unet = any(is_unet_block(squash(key)) for key in keys)
        for key in keys:
            if key.startswith(wrapper) and not _NOT_DIFFUSION.match(key):
                name = re.sub(r"norm(s\.\d+)?\.scale$", r"norm\1.weight", key.removeprefix(wrapper))
                parameter = self._parameter(
                    DIFFUSION, "diffusion_model.", rewrite(name, HUNYUAN if hunyuan else {}), key
                )
                if self.in_diffusers_names:
                    root = f"lora_unet_{squash(parameter.layer)}" if unet else f"transformer.{parameter.layer}"
                    parameter = replace(parameter, root=root)
                yield parameter

    def _parameter(self, component: str, prefix: str, name: str, key: str) -> Parameter:
        layer = re.sub(r"\.(weight|bias)$", "", name)
        return Parameter(component, layer, name.endswith(".bias"), prefix + layer, key, self.source.specs[key].shape)

    def _encoder(self, prefix: str, encoder: str | None, keys: Sequence[str]) -> Iterator[Parameter]:
        names = {key: key.removeprefix(prefix) for key in keys}
        depth = len(
            {match[1] for key in keys if (match := re.search(r"(?:resblocks|encoder\.layers)\.(\d+)\.mlp", key))}
        )
        if depth and not encoder:
            encoder = _which_clip(prefix, depth)
        root = f"text_encoders.{encoder}.transformer." if encoder else "text_encoders.transformer."
        component = encoder if encoder in CLIPS else OTHER_TEXT
        for key, stored_name in names.items():
            name = rewrite(stored_name, _OPEN_CLIP if component in CLIPS else _LANGUAGE_MODEL)
            shape = self.source.specs[key].shape
            if name.startswith(_UNLOADED_TEXT) or (component in CLIPS and not name.startswith("text_")):
                continue
            if name == "text_projection":
                yield replace(self._parameter(component, root, name, key), shape=shape[::-1], transposed=True)
            elif ".in_proj_" in name and shape:
                for index, part in enumerate("qkv"):
                    whole = self._parameter(component, root, name.replace("in_proj_", f"{part}_proj."), key)
                    yield replace(whole, shape=(shape[0] // 3, *shape[1:]), start=index * shape[0] // 3)
            elif name.endswith((".weight", ".bias")):
                yield self._parameter(component, root, name, key)


def _which_clip(prefix: str, depth: int) -> str:
    """By its place in a checkpoint where that tells, else as ComfyUI does, by its number of layers."""
    if prefix.endswith("transformer."):
        return "clip_l"
    if prefix == "conditioner.embedders.1.model." or depth > 30:
        return "clip_g"
    return "clip_h" if prefix or depth > 22 else "clip_l"
