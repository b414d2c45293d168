"""The layers of a model file under the names that ComfyUI gives them once loaded, which is what LoRAs address."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from modelutils.lora.diffusers import Place, in_vae, in_wan, is_unet_block, rewrite, squash, translations
from modelutils.lora.keys import Shape
from modelutils.storage.lowbit import Decoder, bundles
from modelutils.storage.source import Source

Target = tuple[str, str, bool]  # component, layer name with underscores, whether it is the bias
DIFFUSION, OTHER_TEXT, VAE, REST = "diffusion", "text", "vae", ""  # components; CLIP encoders go by their own names
CLIPS = ("clip_l", "clip_g", "clip_h")
_WRAPPERS = ("model.diffusion_model.", "diffusion_model.", "model.model.", "net.", "model.")
_NOT_DIFFUSION = re.compile(r"(first_stage_model|vae|cond_stage_model|conditioner|text_encoders?|model_ema)\.")
_VAE_PREFIX = re.compile(r"(first_stage_model|vae)\.")
_DIFFUSERS = re.compile(
    r"down_blocks\.|(single|joint)_transformer_blocks\.|pos_embed\.proj\.|all_x_embedder\.|condition_embedder\."
    r"|noise_refiner\.0\.attention\.to_q\."
)
_TEXT_ENCODER = re.compile(
    r"text_model\.encoder\.|encoder\.layers\.\d+\.(self_attn\.q_proj|mlp\.fc1)\.|transformer\.resblocks\."
    r"|encoder\.block\.|(model\.|language_model\.){0,2}embed_tokens\."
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
_LANGUAGE_MODEL = {
    r"^(model\.language_model\.|language_model\.(model\.)?|(?=(embed_tokens|layers|norm)\.))": "model.",
    r"^model\.visual\.": "visual.",
    r"^model\.lm_head\.": "lm_head.",
}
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
_ON_LOADING: dict[str, dict] = {  # what ComfyUI renames, by a part of a key that marks the family
    "txt_in.individual_token_refiner.": HUNYUAN,
    "pixel_embedder.proj.": {r"^core\.": ""},
}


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
    patchable: bool = True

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
    """A checkpoint, a diffusion model, a text encoder or a VAE.

    `contents` accounts for every tensor, and `parameters` for those that a LoRA can patch. To learn the true shapes of
    packed weights, their settings are read, unless `header_only`.
    """

    def __init__(self, source: Source, header_only: bool = False) -> None:
        self.source, self.decoder = source, Decoder(source)
        self.keys = keys = list(bundles(source))
        self._shapes = {key: source.specs[key].shape if header_only else self.decoder.shape(key) for key in keys}
        self.wrapper = ""  # before the keys of the diffusion model, which are `wrapped`
        self.wrapped: set[str] = set()
        self.in_diffusers_names = False
        self.contents = list(self._contents(keys))
        self.parameters = [parameter for parameter in self.contents if parameter.patchable]
        self.components = {parameter.component for parameter in self.contents} - {REST}
        self.index = {parameter.target: parameter for parameter in self.parameters}
        first = re.compile(r"input_blocks\.(\d+)\.0\.op$|down_blocks\.0\.resnets\.(\d+)\.conv1$")
        found = [match for parameter in self.parameters if (match := first.match(parameter.layer))]
        samplers = [int(match[1]) - 1 for match in found if match[1]]
        self.resnets_per_level = min(samplers) if samplers else max((int(match[2]) + 1 for match in found), default=2)
        for parameter in self.parameters if self.in_diffusers_names else ():  # LoRAs in ComfyUI's names fit it too
            for target, place in self.translations(parameter):
                if place.start is None and not place.swapped:
                    self.index.setdefault(target, parameter)

    def translations(self, parameter: Parameter) -> Iterator[tuple[Target, Place]]:
        """Where ComfyUI might put the parameter, if its name is one of Diffusers'."""
        component, name, bias = parameter.target
        if component == DIFFUSION:
            weight = parameter.key.removesuffix("bias") + "weight" if bias else parameter.key
            for place in translations(name, self.resnets_per_level, self._shapes.get(weight, ())):
                yield (component, place.layer, bias), place

    def _contents(self, keys: Sequence[str]) -> Iterator[Parameter]:
        if any(map(_TEXT_ENCODER.match, keys)):
            yield from self._encoder("", "", keys)
            return
        if "decoder.conv_in.weight" in keys:
            yield from self._vae(keys)
            return
        encoders = {match[0]: match[1] for key in keys if (match := _ENCODER_PREFIX.match(key))}
        for prefix, name in encoders.items():
            yield from self._encoder(prefix, name, [key for key in keys if key.startswith(prefix)])
        yield from self._vae([key for key in keys if _VAE_PREFIX.match(key)])
        self.wrapper = next((prefix for prefix in _WRAPPERS if any(key.startswith(prefix) for key in keys)), "")
        own = [key for key in keys if key.startswith(self.wrapper) and not _NOT_DIFFUSION.match(key)]
        self.wrapped = set(own)
        yield from self._diffusion(own)
        for key in keys:
            if key not in self.wrapped and not _ENCODER_PREFIX.match(key) and not _VAE_PREFIX.match(key):
                yield replace(self._parameter(REST, "", key, key), patchable=False)

    def _parameter(self, component: str, prefix: str, name: str, key: str) -> Parameter:
        layer = re.sub(r"\.(weight|bias)$", "", name)
        return Parameter(component, layer, name.endswith(".bias"), prefix + layer, key, self._shapes[key])

    def _thirds(self, component: str, prefix: str, name: str, key: str, part: str) -> Iterator[Parameter]:
        """q, k and v in an `in_proj_` tensor. `part` is the name of each, with {} for its letter."""
        rows, *columns = self._shapes[key]
        for index, letter in enumerate("qkv"):
            whole = self._parameter(component, prefix, name.replace("in_proj_", f"{part.format(letter)}."), key)
            yield replace(whole, shape=(rows // 3, *columns), start=index * rows // 3)

    def _diffusion(self, keys: Sequence[str]) -> Iterator[Parameter]:
        names = {key: key.removeprefix(self.wrapper) for key in keys}
        self.in_diffusers_names = any(map(_DIFFUSERS.match, names.values()))
        rules = {r"norm(s\.\d+)?\.scale$": r"norm\1.weight"}
        for marker, more in _ON_LOADING.items():
            rules |= more if any(marker in key for key in keys) else {}
        cascade = any(name.startswith(("clip_txt_mapper.", "clip_mapper.")) for name in names.values())
        self.in_diffusers_names &= not cascade  # whose own blocks are `down_blocks` too
        unet = any(is_unet_block(squash(name)) for name in names.values())
        wan = any(name.startswith("condition_embedder.") for name in names.values())
        for key, stored_name in names.items():
            name = rewrite(stored_name, rules)
            parameter = self._parameter(DIFFUSION, "diffusion_model.", name, key)
            if ".in_proj_" in name and parameter.shape and (cascade or "music_encoder" in name):
                yield from self._thirds(DIFFUSION, "diffusion_model.", name, key, "to_{}" if cascade else "{}_proj")
            elif self.in_diffusers_names and (unet or wan):
                layer = squash(parameter.layer)
                yield replace(parameter, root=f"lora_unet_{in_wan(layer) if wan else layer}")
            else:
                yield (
                    replace(parameter, root=f"transformer.{parameter.layer}") if self.in_diffusers_names else parameter
                )

    def _vae(self, keys: Sequence[str]) -> Iterator[Parameter]:
        levels = len({match[1] for key in keys if (match := re.search(r"up_blocks\.(\d+)", key))})
        for key in keys:
            name = in_vae(key[prefix.end() :] if (prefix := _VAE_PREFIX.match(key)) else key, levels)
            yield replace(self._parameter(VAE, "vae.", name, key), patchable=False)

    def _encoder(self, prefix: str, encoder: str | None, keys: Sequence[str]) -> Iterator[Parameter]:
        depth = _clip_depth(keys)
        if encoder and encoder.startswith("text_encoder"):  # a part of a Diffusers folder
            first = [key for key in self.keys if key.startswith("text_encoders.text_encoder.")]
            second = encoder == "text_encoder_2" and _clip_depth(first)
            encoder = ("clip_g" if second else _which_clip("", depth)) if depth else None
        elif depth and not encoder:
            encoder = _which_clip(prefix, depth)
        root = f"text_encoders.{encoder}.transformer." if encoder else "text_encoders.transformer."
        component = encoder if encoder in CLIPS else OTHER_TEXT
        for key in keys:
            name = rewrite(key.removeprefix(prefix), _OPEN_CLIP if component in CLIPS else _LANGUAGE_MODEL)
            parameter = self._parameter(component, root, name, key)
            loaded = not name.startswith(_UNLOADED_TEXT) and (component not in CLIPS or name.startswith("text_"))
            if loaded and name == "text_projection" and len(parameter.shape) == 2:
                yield replace(parameter, shape=parameter.shape[::-1], transposed=True)
            elif loaded and ".in_proj_" in name and name.endswith(("_weight", "_bias")) and parameter.shape:
                yield from self._thirds(component, root, name, key, "{}_proj")
            else:
                yield replace(parameter, patchable=loaded and name.endswith((".weight", ".bias")))


def _clip_depth(keys: Sequence[str]) -> int:
    return len({match[1] for key in keys if (match := re.search(r"(?:resblocks|encoder\.layers)\.(\d+)\.mlp", key))})


def _which_clip(prefix: str, depth: int) -> str:
    """By its place in a checkpoint where that tells, else as ComfyUI does, by its number of layers."""
    if prefix.endswith("transformer."):
        return "clip_l"
    if prefix == "conditioner.embedders.1.model." or depth > 30:
        return "clip_g"
    return "clip_h" if prefix or depth > 22 else "clip_l"
