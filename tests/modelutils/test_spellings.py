"""One architecture under its several spellings, and in its several files."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from modelutils import Compare, Convert, Inspect, LoraApply, LoraExtract, LoraMerge, LoraResize, Merge, ModelUtilsError

from . import stock
from .samples import PEFT, close, pair, same_bytes

WRAPPER = "model.diffusion_model."
TO_DIFFUSERS = {
    "SDXL": stock.comfy.utils.unet_to_diffusers,
    "Flux": stock.comfy.utils.flux_to_diffusers,
    "SD3": stock.comfy.utils.mmdit_to_diffusers,
    "PixArtAlpha": stock.comfy.utils.pixart_to_diffusers,
    "AuraFlow": stock.comfy.utils.auraflow_to_diffusers,
    "ZImage": stock.comfy.utils.z_image_to_diffusers,
}


def part(tensors, prefix):
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def in_diffusers(family, native):
    """By the table that ComfyUI loads such a file with. Whatever the table omits keeps its name."""
    spelt, covered = {}, set()
    for name, place in TO_DIFFUSERS[family](stock.model(family).config.unet_config).items():
        key, rows, *function = (place, None) if isinstance(place, str) else place
        if (
            key in native
            and (key, rows) not in covered
            and not re.search(r"to_qkv_mlp|linear_(in|out)|to_out\.[wb]", name)
        ):
            covered |= {(key, rows), key}
            spelt[name] = (function or [torch.clone])[0](native[key].narrow(*rows) if rows else native[key])
    return spelt | {key: value for key, value in native.items() if key not in covered}


def moved(tensors):
    return {key: value + torch.randn_like(value) / 8 for key, value in tensors.items()}


def require_alike(save, run, ours, theirs, other):
    """`ours` and `theirs` spell the two models in `other` and their mean, each in its own way."""
    one, two = other
    mean = {key: (one[key] + two[key]) / 2 for key in one}
    for first, second in ((ours, theirs), (theirs, ours)):
        merged, expected = run(Merge(save(first(one)), save(second(two)))), first(mean)
        assert not merged.report.notes and merged.keys() == expected.keys()
        for key, value in expected.items():
            close(merged[key], value)
        report = Compare(save(first(one)), save(second(one))).run()
        head, overall, _ = report.tables[0].rows
        assert not report.notes and overall[head.index("max difference")] == "0"


@pytest.mark.parametrize("family", TO_DIFFUSERS)
@pytest.mark.slow
def test_diffusers_names_merge_compare_and_extract_with_comfyuis(family, save, run):
    model = stock.model(family)
    native = part(model.checkpoint, WRAPPER)
    require_alike(save, run, dict, lambda tensors: in_diffusers(family, tensors), (native, moved(native)))
    in_blocks = {key: value for key, value in native.items() if value.ndim == 2 and re.search(r"\.\d\..*weight", key)}
    tuned = native | {key: value + torch.outer(*map(torch.randn, value.shape)) for key, value in in_blocks.items()}
    for first, second in ((tuned, in_diffusers(family, native)), (in_diffusers(family, tuned), native)):
        lora = run(LoraExtract(save(first), save(second), rank=2))
        assert not lora.report.notes
        patched = part(model.patched((lora, 1)), WRAPPER)
        for key, value in tuned.items():
            close(patched[key], value, 1e-4)


@pytest.mark.parametrize("prefix", ["net.", "model.", "model.model.", "diffusion_model.", WRAPPER])
def test_wrappers(prefix, save, run):
    model = {"blocks.0.norm.key_norm.weight": torch.randn(3), "blocks.0.proj.weight": torch.randn(4, 3)}

    def wrapped(tensors):
        return {prefix + key.replace("_norm.weight", "_norm.scale"): value for key, value in tensors.items()}

    require_alike(save, run, dict, wrapped, (model, moved(model)))


def test_text_encoders(save, run):
    sdxl = stock.model("SDXL")
    clip = part(sdxl.weights, "clip_g.transformer.")

    def bare(tensors):
        return {key.removeprefix("text_model."): value for key, value in tensors.items()}

    def open_clip(tensors):
        named = {f"clip_g.transformer.{key}": value for key, value in tensors.items()}
        return part(sdxl.config.process_clip_state_dict_for_saving(named), "conditioner.embedders.1.model.")

    for ours, theirs in ((dict, bare), (bare, open_clip)):
        require_alike(save, run, ours, theirs, (clip, moved(clip)))
    lora = run(LoraExtract(save(bare(moved(clip))), save(open_clip(clip)), rank=2))
    assert "text_encoders.clip_l.transformer.text_model.encoder.layers.1.self_attn.k_proj.lora_A.weight" in lora
    qwen = {"embed_tokens.weight": torch.randn(4, 3), "layers.0.mlp.up_proj.weight": torch.randn(4, 3)}
    for prefix in ("model.", "model.language_model.", "language_model.model."):
        require_alike(save, run, dict, lambda t, p=prefix: {p + k: v for k, v in t.items()}, (qwen, moved(qwen)))


def test_a_vae(save, run):
    shapes = {
        "decoder.conv_in": (4, 4, 3, 3),
        "decoder.conv_norm_out": (4,),
        "encoder.down_blocks.0.downsamplers.0.conv": (4, 4, 3, 3),
        "encoder.mid_block.resnets.1.norm1": (4,),
        "encoder.mid_block.attentions.0.group_norm": (4,),
        **{f"decoder.up_blocks.{n}.resnets.2.conv_shortcut": (4, 4, 1, 1) for n in range(4)},
        **{f"decoder.mid_block.attentions.0.{name}": (4, 4) for name in ("to_q", "key", "to_v", "to_out.0")},
    }
    vae = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    require_alike(save, run, dict, stock.comfy.diffusers_convert.convert_vae_state_dict, (vae, moved(vae)))


WAN = {
    "blocks.0.attn1.to_q": "blocks.0.self_attn.q",
    "blocks.0.attn1.to_out.0": "blocks.0.self_attn.o",
    "blocks.0.attn2.to_v": "blocks.0.cross_attn.v",
    "blocks.0.attn2.add_k_proj": "blocks.0.cross_attn.k_img",
    "blocks.0.ffn.net.0.proj": "blocks.0.ffn.0",
    "blocks.0.ffn.net.2": "blocks.0.ffn.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "proj_out": "head.head",
}


@pytest.mark.parametrize("prefix", ["transformer.", "base_model.model.", "diffusion_model.", ""])
def test_a_wan_lora_in_diffusers_names(prefix, save, run):
    wan, theirs, ours = stock.model("WAN21_I2V"), {}, {}
    for name, native in WAN.items():
        layer = pair("", wan.shape(f"diffusion_model.{native}"), suffixes=PEFT)
        theirs |= {prefix + name + suffix: value for suffix, value in layer.items()}
        ours |= {f"diffusion_model.{native}{suffix}": value for suffix, value in layer.items()}
    expected = wan.patched((ours, 1))
    halves = LoraMerge([save(theirs), save(ours)], strength=0.5)
    results = [wan.patched((run(tool), 1)) for tool in (halves, LoraResize(save(theirs), rank=2))]
    for result in (*results, run(LoraApply(save(wan.checkpoint), [save(theirs)]))):
        for key, value in expected.items():
            close(result[key], value, 1e-4)


def sharded(tensors, folder, stem="diffusion_pytorch_model"):
    folder.mkdir(parents=True)
    homes = {key: f"{stem}-{1 + index % 2:05}-of-00002.safetensors" for index, key in enumerate(tensors)}
    for name in set(homes.values()):
        save_file({key: tensors[key].contiguous() for key in homes if homes[key] == name}, folder / name)
    (index := folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return index


def test_a_model_in_shards_is_one_file_by_any_of_its_paths(save, run, tmp_path):
    model = {f"blocks.{n}.proj.weight": torch.randn(4, 3) for n in range(5)}
    index = sharded(model, tmp_path / "model")
    first, second = sorted(index.parent.glob("*.safetensors"))
    for path in (index, index.parent, second):
        copied = run(Convert(path, dtype="fp32"))
        assert copied.keys() == model.keys() and "files read as" in str(copied.report)
        for key, value in model.items():
            same_bytes(copied[key], value)
    with pytest.raises(ModelUtilsError, match="one of the inputs"):
        Convert(index).run(first, overwrite=True)
    for homes, message in [
        ({"absent": first.name}, "tensors that its shards lack: absent"),
        ({"w": f"../model/{first.name}"}, "outside its own folder"),
        ([], "no weight_map"),
    ]:
        (bad := index.with_name("bad.index.json")).write_text(json.dumps({"weight_map": homes}))
        with pytest.raises(ModelUtilsError, match=message):
            Inspect(bad).run()
    first.unlink()
    for path in (index, index.parent, second):
        with pytest.raises(ModelUtilsError, match=f"download the rest: {first.name}"):
            Inspect(path).run()


def test_a_folder_must_hold_one_model(tmp_path):
    for name, value in {"model.fp16": 1.0, "model": 2.0}.items():
        save_file({name: torch.tensor(value)}, tmp_path / f"{name}.safetensors")
    assert "\nmodel  float32" in str(Inspect(tmp_path).run())
    (tmp_path / "other.safetensors").touch()
    with pytest.raises(ModelUtilsError, match="several models"):
        Inspect(tmp_path).run()


def test_a_diffusers_pipeline_stands_for_its_checkpoint(save, run, tmp_path):
    sdxl, folder = stock.model("SDXL"), tmp_path / "pipeline"
    roots = ["lora_unet_middle_block_1_transformer_blocks_0_attn1_to_q", "lora_unet_input_blocks_1_0_in_layers_2"]
    roots += [f"lora_te{number}_text_model_encoder_layers_1_self_attn_k_proj" for number in (1, 2)]
    lora = {key: value for root in roots for key, value in pair(root, sdxl.shape(root)).items()}
    tuned = sdxl.patched((lora, 1))
    sharded(in_diffusers("SDXL", part(tuned, WRAPPER)), folder / "unet")
    sharded(part(tuned, "conditioner.embedders.0.transformer."), folder / "text_encoder", "model")
    clip_g = stock.comfy.utils.clip_text_transformers_convert(part(tuned, "conditioner.embedders.1.model."), "", "")
    sharded(clip_g, folder / "text_encoder_2", "model")
    parts = dict.fromkeys(["unet", "text_encoder", "text_encoder_2", "vae", "tokenizer"], ("library", "Class"))
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "Pipeline", **parts}))

    base = save(sdxl.checkpoint)
    extracted, merged = run(LoraExtract(folder, base, rank=2)), run(Merge(base, folder / "model_index.json", alpha=1))
    assert len(extracted) == 2 * len(roots) and not extracted.report.notes and not merged.report.notes
    for result in (sdxl.patched((extracted, 1)), merged):
        for key, value in tuned.items():
            close(result[key], value, 1e-4)
