"""Checks on small text encoders, which run inside ComfyUI. GGUF files get their names from the gguf package's table."""

import functools
import io
import json
from unittest import mock

import gguf
import pytest
import sentencepiece
import torch
from safetensors.torch import save_file
from sentencepiece import sentencepiece_model_pb2

import vk_runtime
from lowbit import files
from lowbit.diffusion import CPU, GPU, difference
from runtime.checks import seeded as numbers
from testbed import seeded

T5 = {"d_model": 256, "d_ff": 512, "d_kv": 64, "num_heads": 4, "num_layers": 2}
CLIP_L = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 2}
LLM = {"vocab_size": 96, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
LLM |= {"num_attention_heads": 4, "num_key_value_heads": 2}
HEADS = {"head_count": 4, "head_count_kv": 2}


def as_llama_cpp_names(weights, architecture, blocks=2):
    table = gguf.get_tensor_name_map(
        next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), blocks
    )
    return {key: table.get_name(key, try_suffixes=(".weight", ".bias")) for key in weights}


def halves(module):
    """Seeded weights that fp16 holds exactly, as it does those of published models."""
    return {key: tensor.float() for key, tensor in seeded.weights(module.state_dict(), torch.bfloat16).items()}


@torch.inference_mode()
def encodes_for_flux(folder, name, loader):
    """T5 in a low-bit file, beside CLIP in an ordinary one, through the loader node."""
    import comfy.sd
    import comfy.text_encoders.flux
    import folder_paths
    import nodes

    options = {"t5xxl_model_config": T5, "clip_l_model_config": CLIP_L}
    blank = comfy.text_encoders.flux.FluxClipModel(dtype=torch.float32, model_options=options)
    t5, clip_l = halves(blank.t5xxl.transformer), halves(blank.clip_l.transformer)
    t5 = {key: tensor / 16 if key.endswith(".q.weight") else tensor for key, tensor in t5.items()}  # T5 does not scale
    folder_paths.add_model_folder_path("text_encoders", str(folder))
    save_file({key: tensor.clone() for key, tensor in clip_l.items()}, folder / "clip_l.safetensors")
    if name[0] == "Q":
        names, file = as_llama_cpp_names(t5, "t5encoder"), f"{folder.name}.gguf"
        stored = files.write_gguf(folder / file, {names[key]: t5[key] for key in t5}, name.split("+"), "t5encoder")
        values = {key: stored[names[key]] for key in t5}
    else:
        file = f"{folder.name}.safetensors"
        values = files.write_safetensors(folder / file, t5, name)

    load = comfy.sd.load_text_encoder_state_dicts
    on_cpu = options | {"load_device": CPU, "dtype": torch.float32}
    with (
        mock.patch.object(comfy.sd, load.__name__, lambda *arguments: load(*arguments[:3], options)),
        # ComfyUI looks for the 24th block before it looks at a T5's dtype.
        mock.patch.object(comfy.sd, "t5xxl_detect", lambda parts: comfy.text_encoders.sd3_clip.t5_xxl_detect(parts[1])),
        mock.patch.object(comfy.text_encoders.long_clipl, "model_options_long_clip", lambda _, *options: options),
    ):
        twin = load([clip_l, values], clip_type=comfy.sd.CLIPType.FLUX, model_options=on_cpu)
        node = nodes.NODE_CLASS_MAPPINGS[loader]()
        inputs = {"clip_name1": "clip_l.safetensors", "clip_name2": file, "type": "flux"}
        offered = node.INPUT_TYPES()["required"] | node.INPUT_TYPES().get("optional", {})
        assert all(value in offered[name][0] for name, value in inputs.items())
        (clip,) = getattr(node, node.FUNCTION)(**inputs)

    layer = "text_encoders.t5xxl.transformer.encoder.block.1.layer.1.DenseReluDense.wo"
    lora = {f"{layer}.lora_up.weight": numbers(256, 4) / 4, f"{layer}.lora_down.weight": numbers(4, 512) / 4}
    results = []
    for pair in ((clip, twin), [comfy.sd.load_lora_for_models(None, each, lora, 0, 1)[1] for each in (clip, twin)]):
        vk_runtime.statistics.take()
        actual, expected = (each.encode_from_tokens(each.tokenize("a red fox")).cpu() for each in pair)
        assert vk_runtime.statistics.take()["gpu"]["low-bit"] >= 15
        assert difference(actual, expected) < 2e-5
        results.append(actual)
    assert difference(*results) > 0.01


@torch.inference_mode()
def generates_logits(folder, architecture, model_name):
    import comfy.ops
    from comfy.text_encoders import llama

    from comfyui_vulkan.lowbit.gguf_file import GGUFFile
    from comfyui_vulkan.lowbit.gguf_layers import loading_gguf
    from comfyui_vulkan.lowbit.gguf_text import text_encoder

    build = functools.partial(getattr(llama, model_name), LLM, torch.float32, CPU, comfy.ops.manual_cast)
    twin = build()
    weights = halves(twin)
    names = as_llama_cpp_names({key.replace("model.lm_head", "lm_head"): 0 for key in weights}, architecture)
    names = dict(zip(weights, names.values(), strict=True))

    def converted(key, tensor, sign):
        """What llama.cpp's converter does to a tensor or, with a negative sign, undoes."""
        if architecture.startswith("gemma") and key.endswith("norm.weight"):
            return tensor + sign
        heads = {"q_proj": 4, "k_proj": 2}.get(key.split(".")[-2])
        if architecture == "llama" and heads:
            return tensor.unflatten(0, (heads, 2, -1) if sign > 0 else (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        return tensor

    stored = {names[key]: converted(key, tensor, 1) for key, tensor in weights.items()}
    values = files.write_gguf(folder / "model.gguf", stored, ["Q6_K"], architecture, HEADS)
    twin.load_state_dict({key: converted(key, values[names[key]], -1) for key in weights})
    loaded = text_encoder(GGUFFile(folder / "model.gguf"))
    with loading_gguf():
        model = build()
        model.load_state_dict({key.replace("lm_head", "model.lm_head"): tensor for key, tensor in loaded.items()})

    def logits(network, place):
        hidden = network.to(place)(torch.tensor([[5, 95, 0]]).to(place), dtype=torch.float32)[0]
        return (network.logits(hidden) if hasattr(network, "logits") else hidden).cpu()

    model.to(GPU)
    with vk_runtime.profile() as profile:
        actual = logits(model, GPU)
    assert difference(actual, logits(twin, CPU)) < 2e-5
    unpacked = [row.label.removesuffix(" +") for row in profile.rows if row.label.startswith("unpack")]
    assert unpacked == ["unpack 3x256 from Q6_K"], unpacked  # the embedding's three rows, and no whole table


@torch.inference_mode()
def reads_a_vision_tower(folder, architecture):
    import comfy.ops
    from comfy.text_encoders import qwen3vl, qwen_vl

    from comfyui_vulkan.lowbit.gguf_file import GGUFFile
    from comfyui_vulkan.lowbit.gguf_text import text_encoder

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    if architecture == "qwen3vl":
        config = (
            qwen3vl.QWEN3VL_VISION_COMMON
            | sizes
            | {"depth": 12, "deepstack_visual_indexes": [5, 11], "out_hidden_size": 8}
        )
        tower, prefix = qwen3vl.Qwen3VLVisionModel(config, ops=comfy.ops.manual_cast), "model.visual."
    else:
        tower = qwen_vl.Qwen2VLVisionTransformer(**sizes, output_hidden_size=8, num_layers=2, ops=comfy.ops.manual_cast)
        prefix = "visual."
    weights, stored = halves(tower), {}
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 12)
    for key, tensor in weights.items():
        key = key.replace("merger.linear_fc1", "merger.mlp.0").replace("merger.linear_fc2", "merger.mlp.2")
        if key.startswith("deepstack"):
            _, place, part, role = key.split(".")
            stored[f"v.deepstack.{(5, 11)[int(place)]}.{part.removeprefix('linear_')}.{role}"] = tensor
        elif key == "patch_embed.proj.weight":
            stored |= {"v.patch_embd.weight": tensor[:, :, 0], "v.patch_embd.weight.1": tensor[:, :, 1]}
        else:
            split = ".qkv." in key and architecture == "qwen2vl"
            parts = zip("qkv", tensor.chunk(3), strict=True) if split else [("qkv", tensor)]
            for part, piece in parts:
                name = f"visual.{key}".replace("qkv", part).replace("merger.norm", "merger.ln_q")
                stored[table.get_name(name, try_suffixes=(".weight", ".bias"))] = piece
    projector = {"qwen2vl": "qwen2.5vl_merger", "qwen3vl": "qwen3vl_merger"}[architecture]
    files.write_gguf(folder / "mmproj.gguf", stored, ["Q8_0"], "clip", {"clip_projector_type": projector})
    files.write_gguf(folder / "model.gguf", {"output_norm.weight": numbers(8)}, [], architecture)
    language = GGUFFile(folder / "model.gguf")

    loaded = text_encoder(language, GGUFFile(folder / "mmproj.gguf"))
    assert loaded.keys() == {"model.norm.weight", *(prefix + key for key in weights)}
    assert all(difference(loaded[prefix + key].float(), tensor) < 1e-3 for key, tensor in weights.items())
    with pytest.raises(ValueError, match="not the mmproj file"):
        text_encoder(language, language)


def refuses_pictures_without_a_tower(folder):
    import comfy.sd

    from comfyui_vulkan.lowbit.gguf_models import load_text_encoders

    files.write_gguf(folder / "model.gguf", {"output_norm.weight": numbers(8)}, [], "qwen2vl")
    encoder = torch.nn.ModuleDict({"visual": torch.nn.Identity()})
    with mock.patch.object(comfy.sd, "load_text_encoder_state_dicts", return_value=mock.Mock(cond_stage_model=encoder)):
        load_text_encoders([str(folder / "model.gguf")])
    with pytest.raises(ValueError, match="without its vision part"):
        encoder.visual(torch.ones(1))


PROMPTS = ["A red  fox, jumping.", "<start_of_turn>Ｆｕｌｌ width 狐 and ﬁ\nligatures "]  # noqa: RUF001


def rebuilds_sentencepiece(folder, kind):
    from comfy.text_encoders.spiece_tokenizer import SPieceTokenizer

    from comfyui_vulkan.lowbit.gguf_file import GGUFFile
    from comfyui_vulkan.lowbit.gguf_tokenizers import embedded

    gemma = {"model_type": "bpe", "normalization_rule_name": "identity", "add_dummy_prefix": False}
    gemma |= {"remove_extra_whitespaces": False, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(json.__doc__.splitlines()),
        model_writer=(written := io.BytesIO()),
        vocab_size=420,
        byte_fallback=True,
        user_defined_symbols=["<start_of_turn>"],
        minloglevel=2,
        **(gemma if kind == "llama" else {}),
    )
    original = sentencepiece_model_pb2.ModelProto.FromString(written.getvalue())
    pieces, normalizer = original.pieces, original.normalizer_spec
    fields = {
        "tokenizer_model": kind,
        "token_list": [piece.piece for piece in pieces],
        "token_scores": [piece.score for piece in pieces],
        "token_types": [3 if piece.piece in ("<unk>", "<start_of_turn>") else piece.type for piece in pieces],
        "add_space_prefix": normalizer.add_dummy_prefix,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | ({"precompiled_charsmap": normalizer.precompiled_charsmap} if kind == "t5" else {})
    files.write_gguf(folder / "model.gguf", {}, [], "t5", fields)
    rebuilt = embedded(GGUFFile(folder / "model.gguf"))["spiece_model"]
    ours, theirs = (SPieceTokenizer(model, add_bos=True) for model in (rebuilt, written.getvalue()))
    assert [ours(prompt) for prompt in PROMPTS] == [theirs(prompt) for prompt in PROMPTS]


def rebuilds_tekken(folder):
    import base64

    from comfyui_vulkan.lowbit.gguf_file import GGUFFile
    from comfyui_vulkan.lowbit.gguf_tokenizers import embedded

    fields = {"tokenizer_model": "gpt2", "tokenizer_pre": "tekken"}
    fields |= {"token_list": ["<unk>", "<s>", "a", "Ġfox", "Ã©Ċ"], "token_types": [3, 3, 1, 1, 1]}
    files.write_gguf(folder / "model.gguf", {}, [], "llama", fields)
    model = json.loads(embedded(GGUFFile(folder / "model.gguf"))["tekken_model"].numpy().tobytes())
    assert model["config"]["default_vocab_size"] == 5
    assert [(token["rank"], token["token_str"]) for token in model["special_tokens"]] == [(0, "<unk>"), (1, "<s>")]
    words = [(token["rank"], base64.b64decode(token["token_bytes"]).decode()) for token in model["vocab"]]
    assert words == [(0, "a"), (1, " fox"), (2, "é\n")]


def refuses_the_wrong_file(folder):
    from comfyui_vulkan.lowbit.gguf_models import load_diffusion_model, load_text_encoders

    def written(architecture, keep=None, **fields):
        path = folder / f"{architecture}.gguf"
        files.write_gguf(path, {"a.weight": numbers(8, 256)}, ["Q8_0"], architecture, fields)
        path.write_bytes(path.read_bytes()[:keep])
        return str(path)

    (folder / "page.gguf").write_text("<!doctype html><title>Sign in</title>")
    for path, message in [
        (written("t5"), "is a text encoder"),
        (written("flux"), "no diffusion model"),
        (str(folder / "page.gguf"), "page.gguf cannot be read as a GGUF file: it does not begin"),
        *[(written(f"cut{keep}", keep), "cut short" if keep else "empty file") for keep in (0, 10, 50, 90, -100)],
    ]:
        with pytest.raises(ValueError, match=message):
            load_diffusion_model(path)
    for architecture, message in (("flux", "of the kind 'flux'"), ("qwen3vl", "Put the mmproj file")):
        with pytest.raises(ValueError, match=message):
            load_text_encoders([written(architecture)])
