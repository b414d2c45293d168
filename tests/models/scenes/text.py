"""Text and vision encoders, and token generation."""

import functools
from unittest import mock

import comfy.clip_vision
import comfy.sd1_clip
import comfy.sdxl_clip
import torch
from comfy.text_encoders import flux, krea2, llama, lumina2, qwen3vl, qwen_image, qwen_vl, wan, z_image
from comfy_extras.nodes_textgen import TextGenerate

from benchmarks import encoders, generation
from benchmarks.encoders import CLIP, T5
from models.scenes import picture
from testbed import seeded

PROMPT = "a (red:1.3) lighthouse on a cliff at dawn, seen from the sea"
LLAMA = encoders.LLAMA | {"num_hidden_layers": 3}
GEMMA = LLAMA | {"vocab_size": 1000, "num_hidden_layers": 6}


class Numbers:
    """Stands in for the tokenizers that come in a model's file: a token for each word."""

    def __init__(self, name, start=(), end=(), **_):
        self.name, self.start, self.end = name, start, end

    def tokenize_with_weights(self, text, *_, **__):
        words = [3 + sum(word.encode()) % 100 for word in text.split()]
        return {self.name: [[(token, 1.0) for token in (*self.start, *words, *self.end)]]}

    def decode(self, tokens, **_):
        return " ".join(map(str, tokens))


ENCODERS = {
    "clip-l": (comfy.sd1_clip.SD1ClipModel, comfy.sd1_clip.SD1Tokenizer, {"clip_l": CLIP}),
    "clip-l and clip-g": (
        comfy.sdxl_clip.SDXLClipModel,
        comfy.sdxl_clip.SDXLTokenizer,
        {"clip_l": CLIP, "clip_g": CLIP},
    ),
    "t5 and clip-l": (flux.flux_clip(), flux.FluxTokenizer, {"clip_l": CLIP, "t5xxl": T5}),
    "umt5": (wan.te(), functools.partial(Numbers, "umt5xxl", end=(1, 0, 0)), {"umt5xxl": T5 | {"vocab_size": 1000}}),
    "qwen3": (z_image.te(), z_image.ZImageTokenizer, {"qwen3_4b": LLAMA}),
    "qwen3-fp8": (z_image.te(torch.float8_e4m3fn), z_image.ZImageTokenizer, {"qwen3_4b": LLAMA}),
    "qwen2.5-vl": (qwen_image.te(), qwen_image.QwenImageTokenizer, {"qwen25_7b": LLAMA}),
    "qwen3-vl": (krea2.te(), krea2.Krea2Tokenizer, {"qwen3vl_4b": LLAMA}),
    "gemma2": (lumina2.te(), functools.partial(Numbers, "gemma2_2b", (2,)), {"gemma2_2b": GEMMA}),
    "gemma3": (lumina2.te(model_type="gemma3_4b"), functools.partial(Numbers, "gemma3_4b", (2,)), {"gemma3_4b": GEMMA}),
}


@functools.cache
def _encoder(name):
    model, tokenizer, configs = ENCODERS[name]
    tower = functools.partial(qwen_vl.Qwen2VLVisionTransformer, intermediate_size=256, num_heads=2, num_layers=8)
    tower3 = {"hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "depth": 2, "deepstack_visual_indexes": [0]}
    with (
        mock.patch.object(qwen_vl, "Qwen2VLVisionTransformer", lambda **given: tower(**given | {"hidden_size": 128})),
        mock.patch.dict(qwen3vl.QWEN3VL_VISION, qwen3vl_4b=tower3),
        mock.patch.object(krea2, "KREA2_TAP_LAYERS", [1, 2]),
        mock.patch.object(llama.Gemma3_4B_Config, "sliding_attention", [8] * 5 + [False]),
    ):
        options = {f"{part}_model_config": config for part, config in configs.items()}
        return encoders.text_encoder(model, tokenizer, dtype=torch.bfloat16, **options)


def encode(name):
    clip = _encoder(name)
    options = {"images": [picture(1, 64, 96)]} if name.endswith("-vl") else {}
    ((hidden, extras),) = clip.encode_from_tokens_scheduled(clip.tokenize(PROMPT, **options))
    return [hidden, *(value for value in extras.values() if torch.is_tensor(value))]


def generate(name, sampling, forced):
    """The text's bytes and each step's logits. Where rounding could pick other tokens, they are `forced`."""
    clip, logits = _encoder(name), []
    sample_token = llama.BaseGenerate.sample_token

    def watch(self, scores, *args, **kwargs):
        logits.append(scores[:, :1000].clone())
        token = sample_token(self, scores, *args, **kwargs)
        return torch.full_like(token, 200 + len(logits)) if forced else token

    with mock.patch.object(llama.BaseGenerate, "sample_token", watch):
        text = TextGenerate.execute(clip, PROMPT, 6, generation.SAMPLING | {"sampling_mode": sampling})[0]
    assert len(logits) == 6
    return [torch.tensor(list(text.encode())), *logits]


def generate_with_changed_layers():
    """A hook on the first layer and a function on a weight of the second, which the fused layer must not pass over."""
    first, second, _ = _encoder("qwen3").cond_stage_model.qwen3_4b.transformer.model.layers
    _encoder("qwen3").load_model()
    with (
        first.mlp.register_forward_hook(lambda _, __, output: -output),
        mock.patch.object(second.self_attn.o_proj, "weight_function", [torch.neg]),
    ):
        return generate("qwen3", "off", False)


def encode_with_changed_layers():
    """The same for CLIP's fused layer, with a function on the weight of a norm."""
    first, second, *_ = _encoder("clip-l").cond_stage_model.clip_l.transformer.text_model.encoder.layers
    _encoder("clip-l").load_model()
    with (
        first.mlp.register_forward_hook(lambda _, __, output: -output),
        mock.patch.object(second.layer_norm2, "weight_function", [torch.neg]),
    ):
        return encode("clip-l")


def see(kind, activation):
    config = {"model_type": kind, "hidden_act": activation, "image_size": 56, "patch_size": 14, "num_channels": 3}
    vision = comfy.clip_vision.ClipVisionModel(CLIP | config | {"projection_dim": 128})
    seeded.fill(vision.model)
    output = vision.encode_image(picture(2, 70, 90))
    return [output.last_hidden_state, output.penultimate_hidden_states, output.image_embeds]
