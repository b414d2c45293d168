"""inspect, compare, rename, prune and convert, and the quantisation guard."""

import csv
import json
import re

import pytest
import torch
from safetensors import safe_open

from modelutils import Compare, Convert, Inspect, LoraApply, Merge, ModelUtilsError, Prune, Rename
from modelutils.storage.source import Source

from .samples import PEFT, ROOT, change, close, error, pair, same_bytes

FP8 = torch.float8_e4m3fn


@pytest.fixture
def quantised(save):
    """Listed in the metadata: one layer that can be decoded, and one whose scales are incomplete."""
    tensors = {
        "a.weight": torch.randn(4, 4).to(FP8),
        "a.weight_scale": torch.tensor(0.3),
        "b.weight": torch.randint(255, (4, 8), dtype=torch.uint8),
        "b.weight_scale": torch.rand(4, 1).to(FP8),
        "b.weight_scale_2": torch.tensor(0.1),
        "norm.weight": torch.randn(3),
    }
    table = {"layers": {"a": {"format": "float8_e4m3fn"}, "b": {"format": "nvfp4"}}}
    return tensors, save(tensors, {"_quantization_metadata": json.dumps(table)})


def listed(output):
    with safe_open(output.path, "pt") as file:
        return list(json.loads(file.metadata()["_quantization_metadata"])["layers"])


def test_scales_travel_with_their_weight(quantised, run):
    tensors, path = quantised
    renamed = run(Rename(path, old=["b.weight"], new=["c.weight"]))
    for key, value in tensors.items():
        same_bytes(renamed[key.replace("b.", "c.")], value)
    assert listed(renamed) == ["a", "c"]
    pruned = run(Prune(path, discard="scale_2"))
    assert pruned.keys() == {"a.weight", "a.weight_scale", "norm.weight"} and listed(pruned) == ["a"]


def test_converting_decodes_what_it_can_and_copies_the_rest(quantised, run):
    tensors, path = quantised
    converted = run(Convert(path, dtype="bf16"))
    same_bytes(converted["a.weight"], (tensors["a.weight"].float() * 0.3).bfloat16())
    for key in ("b.weight", "b.weight_scale", "b.weight_scale_2"):
        same_bytes(converted[key], tensors[key])
    assert "a.weight_scale" not in converted and listed(converted) == ["b"] and "b.weight" in str(converted.report)


def test_legacy_scaled_fp8(save, run):
    weight = torch.randn(4, 4).to(FP8)
    path = save({"scaled_fp8": torch.zeros(2).to(FP8), "a.weight": weight, "a.scale_weight": [2.0]})
    decoded = run(Convert(path, dtype="fp32"))
    assert list(decoded) == ["a.weight"]
    close(decoded["a.weight"], weight.float() * 2)


def test_layers_that_cannot_be_decoded_are_never_merged_or_guessed_at(quantised, save, run):
    tensors, path = quantised
    with pytest.raises(ModelUtilsError, match="is quantised"):
        run(Merge(path, path))
    for key, value in run(Merge(path, path, include="norm", dtype="fp16")).items():
        same_bytes(value, tensors[key].half() if key == "norm.weight" else tensors[key])
    with pytest.raises(ModelUtilsError, match="cannot be decoded"):
        run(LoraApply(path, [save(pair("lora_unet_b", (4, 8)))], requantize=True))


def test_tokenizer_blobs_do_not_make_a_file_quantised(save, run):
    model = {f"blob{n}": torch.arange(9, dtype=torch.uint8) for n in range(3)} | {"w": torch.ones(2)}
    same_bytes(run(Merge(save(model), save(model)))["blob2"], model["blob2"])


def test_plain_fp8_is_baked_into_without_gaining_a_scale(save, run):
    weight, lora = torch.randn(12, 10).to(FP8), pair()
    baked = run(LoraApply(save({"blocks.0.proj.weight": weight}), [save(lora)], requantize=True))
    ((key, value),) = baked.items()
    assert value.dtype == FP8 and error(value, weight.double() + change(lora)) < 0.05, key


def test_only_what_comfyui_can_load_is_quantised(save, run):
    layers = {
        "model.diffusion_model.blocks.0.qkv": True,
        "model.diffusion_model.final_layer.linear": False,
        "model.diffusion_model.blocks.0.kept": False,
        "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q": True,
        "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.relative_attention_bias": False,
        "text_encoders.t5xxl.transformer.encoder.block.23.layer.1.DenseReluDense.wi": True,
        "text_encoders.t5base.transformer.encoder.block.0.layer.0.SelfAttention.q": False,
        "text_encoders.qwen3_4b.transformer.model.layers.0.self_attn.k_proj": True,
        "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1": False,
        "vae.decoder.blocks.0.proj": False,
    }
    small = run(Convert(save({f"{name}.weight": torch.randn(32, 32) for name in layers}), dtype="int8", exclude="kept"))
    assert {name: small[f"{name}.weight"].dtype == torch.int8 for name in layers} == layers
    pixart = {f"{name}.weight": torch.randn(32, 32) for name in [*layers, "model.diffusion_model.t_block.1"]}
    quantised = run(Convert(save(pixart), dtype="int8")).report.counts["quantised"]
    assert quantised and all(key.startswith("model.diffusion_model.") for key in quantised)
    for tensors, message in [
        (pair(), "nothing to quantise"),
        ({"encoder.block.23.layer.1.DenseReluDense.wi_1.weight": torch.ones(5120, 16)}, "T5-XXL"),
        ({"down_blocks.0.x.weight": torch.ones(32, 32)}, "Diffusers"),
    ]:
        with pytest.raises(ModelUtilsError, match=message):
            run(Convert(save(tensors), dtype="fp8"))


def test_convert_casts_floats_only_and_refuses_to_overflow(save, run):
    converted = run(Convert(save(pair(alpha=257.0) | {"ids": torch.arange(3)}), dtype="bf16"))
    assert sorted(str(value.dtype) for value in converted.values()) == [
        *["torch.bfloat16"] * 2, "torch.float32", "torch.int64",
    ]  # fmt: skip
    with pytest.raises(ModelUtilsError, match="too large for fp16"):
        run(Convert(save({"w": [1.0, -1e5]})))


def test_rename(save, run):
    path = save({"net.a": [1.0], "net.b": [2.0]})
    assert run(Rename(path, old="net.a\nnet.b", new="net.b\nnet.a")) == {"net.a": 2, "net.b": 1}
    assert run(Rename(path, old=r"^net\.(.)", new=r"\1.weight", regex=True)) == {"a.weight": 1, "b.weight": 2}
    assert run(Rename(path, old=r"^net\.", regex=True)) == {"a": 1, "b": 2}
    refused = {"net.b": "one name", "__metadata__": "cannot be named", "x\ny": "1 old, 2 new"}
    for new, message in refused.items():
        with pytest.raises(ModelUtilsError, match=message):
            run(Rename(path, old="net.a", new=new))
    with pytest.raises(ModelUtilsError, match="no tensor named c"):
        run(Rename(path, old="c", new="d"))


def test_prune_takes_lora_layers_whole(save, run):
    kept = pair("lora_te_x", alpha=1.0)
    path = save(pair(alpha=1.0) | kept)
    assert (
        run(Prune(path, discard="proj.lora_up")).keys() == run(Prune(path, include="te_x.alpha")).keys() == kept.keys()
    )
    for pattern, message in {"typo": "would be removed", ".": "no layer is left"}.items():
        with pytest.raises(ModelUtilsError, match=message):
            run(Prune(path, discard=pattern))


def test_inspect_and_dry_runs_read_no_tensor(save, tmp_path, monkeypatch):
    path = save(pair(rank=3, dtype=torch.float16), {"author": "me"})
    monkeypatch.delattr(Source, "read")
    text = str(Inspect(path).run())
    assert all(
        part in text for part in ["LoRA", "ranks [3]", "author = me", f"{ROOT}.lora_up.weight  float16  [12, 3]"]
    )
    assert "would write 2 tensors" in str(Convert(path, dtype="fp32").run(tmp_path / "new/x.safetensors", dry_run=True))
    assert list(tmp_path.iterdir()) == [path]


def table(tool, tmp_path):
    tool.run(tmp_path / "report.csv", overwrite=True)
    with open(tmp_path / "report.csv", newline="", encoding="utf-8") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def test_compare(save, tmp_path):
    a, b = ({f"blocks.0.{name}": torch.randn(20, 10) + 1 for name in "xy"} for _ in range(2))
    extras = [
        {"=cmd|<b>": torch.zeros(2), "ids": [1], "shape": [1.0], "lone": [1.0]},
        {"=cmd|<b>": torch.zeros(2), "ids": [2], "shape": [1.0, 2.0]},
    ]
    tool = Compare(save(a | extras[0]), save(b | extras[1]), cwb=True)
    rows = table(tool, tmp_path)
    x, y = (torch.cat(list(model.values())).flatten().double() for model in (a, b))
    expected = {
        "MAE": (x - y).abs().mean(),
        "MSE": (x - y).square().mean(),
        "RMSE": (x - y).square().mean().sqrt(),
        "max difference": (x - y).abs().max(),
        "relative L2": 2 * (x - y).norm() / (x.norm() + y.norm()),
        "cosine": torch.cosine_similarity(x, y, 0),
        "Pearson": torch.stack([x, y]).corrcoef()[0, 1],
        "same sign": (x.sign() == y.sign()).double().mean(),
        "norm B/A": y.norm() / x.norm(),
        "equal": torch.tensor(0),
    }
    for name, value in expected.items():
        assert float(rows["blocks.0"][name]) == pytest.approx(value.item(), abs=1e-5), name
    lowest = torch.cosine_similarity(a["blocks.0.x"], b["blocks.0.x"]).min().item()
    assert float(rows["blocks.0.x"]["row cosine min"]) == pytest.approx(lowest, abs=1e-5)
    assert [rows["'=cmd|<b>"][name] for name in ("cosine", "equal")] == ["N/A", "1.0"]
    assert [rows[name]["scope"] for name in ("lone", "shape")] == ["only in A", "different shapes"]
    assert "differ" in rows["ids"]["scope"] and r"| \=cmd\|&lt;b&gt; |" in str(tool.run())


def test_compare_sees_through_the_spelling_of_loras_and_patches_a_model(save, tmp_path):
    lora, weight = pair(alpha=1.0), torch.randn(12, 10)
    down, up, _ = lora.values()
    same = dict(zip((f"diffusion_model.blocks.0.proj{suffix}" for suffix in PEFT), (down / 2, up), strict=True))
    row = table(Compare(save(lora), save(same), cwb=True), tmp_path)[ROOT]
    assert [float(row[name]) for name in ("relative L2", "match score")] == pytest.approx([0, 1], abs=1e-6)
    row = table(Compare(save({"blocks.0.proj.weight": weight}), save(lora)), tmp_path)["per value"]
    assert float(row["MAE"]) == pytest.approx(change(lora).abs().mean().item(), rel=1e-4)


def test_names_and_metadata_stay_text_in_markdown(save, tmp_path):
    attack = "<img src=x onerror=alert(1)>\n```\n[link](javascript:x)"
    a, b = save({attack: [1.0], f"only {attack}": [1.0]}, {attack: attack}), save({attack: [2.0]})
    for tool in (Inspect(a), Compare(a, b)):
        tool.run(tmp_path / "report.md", overwrite=True)
        text = (tmp_path / "report.md").read_text()
        assert "&lt;img src=x" in text and not re.search(r"<|(?<!\\)[`\[]", text)
