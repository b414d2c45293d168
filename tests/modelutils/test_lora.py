"""Merging and applying LoRAs: alpha, strengths, methods and refusals."""

import itertools
import json
from contextlib import nullcontext

import pytest
import torch

from modelutils import Convert, LoraApply, LoraMerge, LoraNormalize, LoraResize, ModelUtilsError

from .samples import KOHYA, PEFT, ROOT, SUFFIXES, change, close, error, pair, same_bytes

DOWN, UP = (ROOT + suffix for suffix in KOHYA)
FP8 = torch.float8_e4m3fn
METHODS = [
    "concatenate",
    "weighted-sum",
    "dare",
    "ties",
    "dare-ties",
    "enhanced-dare-ties",
    "cwb",
    "delta-cwb",
    "lodestone",
]


@pytest.fixture
def loras():
    """With and without alpha, in three ranks, dtypes and spellings."""
    return [
        pair(rank=4, alpha=1.0, dtype=torch.float16),
        pair("diffusion_model.blocks.0.proj", rank=2, suffixes=PEFT),
        pair("base_model.model.blocks.0.proj", rank=3, alpha=6, dtype=torch.bfloat16, suffixes=SUFFIXES[-1]),
    ]


@pytest.fixture
def deltas(loras):
    roots = (ROOT, "diffusion_model.blocks.0.proj", "base_model.model.blocks.0.proj")
    return torch.stack(list(map(change, loras, roots)))


@pytest.mark.parametrize(("method", "rank"), [("concatenate", 9), ("weighted-sum", 9)])
def test_sums_are_exact(method, rank, loras, deltas, save, run):
    merged = run(LoraMerge(list(map(save, loras)), method=method, strength=[0.5, -1, 2]))
    assert merged.keys() == {DOWN, UP} and merged[DOWN].shape == (rank, 10)
    close(change(merged), 0.5 * deltas[0] - deltas[1] + 2 * deltas[2])


def test_alpha_goes_into_up_before_concatenation(loras, save, run):
    merged = run(LoraMerge(list(map(save, loras))))
    same_bytes(merged[DOWN][:4], loras[0][DOWN].float())
    same_bytes(merged[UP][:, :4], loras[0][UP].float() / 4)


def test_a_weighted_sum_stores_shared_components_once_and_a_lone_negative_weight_negates(save, run):
    lora = pair(rank=3)
    merged = run(LoraMerge([save(lora), save(lora)], method="weighted-sum", strength=[1, -3]))
    assert len(merged[DOWN]) == 3
    close(change(merged), -2 * change(lora))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_sees_only_normalised_factors(method, save, run):
    first, second = pair(rank=4, alpha=1.0), pair(rank=2)
    folded = {DOWN: first[DOWN], UP: first[UP] / 4}
    merged, expected = (run(LoraMerge([save(lora), save(second)], method=method)) for lora in (first, folded))
    assert merged.keys() == expected.keys() and not [key for key in merged if "alpha" in key]
    close(change(merged), change(expected))


def test_ties_trims_and_elects_on_the_deltas(loras, deltas, save, run):
    limits = deltas.abs().flatten(1).kthvalue(24).values[:, None, None]
    kept = deltas * (deltas.abs() >= limits)
    agreeing = kept.where(kept.sign() == kept.sum(0).sign(), torch.nan)
    close(change(run(LoraMerge(list(map(save, loras)), method="ties"))), agreeing.nanmean(0).nan_to_num())


@pytest.mark.parametrize("method", ["dare", "dare-ties"])
def test_dare_drops_entries_of_the_delta(method, save, run):
    lora = pair(shape=(80, 80), alpha=1.0)
    merged = change(run(LoraMerge([save(lora)], method=method, drop_rate=0.25, trim=0.1, strength=-1)))
    assert (merged == 0).double().mean() == pytest.approx(0.25, abs=0.02)
    close(merged, -change(lora) / 0.75 * (merged != 0))


def test_lodestone(loras, deltas, save, run):
    norms = deltas.flatten(1).norm(dim=1)
    goal, slotted = norms.median(), deltas * (norms.median() / norms)[:, None, None]
    expected = {
        "sum": deltas.sum(0),
        "mean": deltas.mean(0),
        "slotnorm": slotted.mean(0),
        "normmatch": deltas.sum(0) * goal / deltas.sum(0).norm(),
        "slotnorm-normmatch": slotted.sum(0) * goal / slotted.sum(0).norm(),
    }
    for mode, value in expected.items():
        close(change(run(LoraMerge(list(map(save, loras)), method="lodestone", lodestone=mode))), value)


@pytest.mark.parametrize("method", ["concatenate", "ties", "delta-cwb"])
def test_recompression_is_optimal_and_reports_its_error(method, loras, save, run):
    paths = list(map(save, loras))
    full, small = change(run(LoraMerge(paths, method=method))), run(LoraMerge(paths, method=method, rank=2))
    best = (torch.linalg.svdvals(full)[2:].norm() / full.norm()).item()
    assert len(small[DOWN]) == 2
    assert [error(change(small), full), small.report.error()] == pytest.approx([best, best], rel=1e-4)


@pytest.mark.parametrize(
    "alpha", [torch.tensor(1.0), torch.tensor(1), torch.tensor([1.0]).double(), torch.ones(()).to(FP8)]
)
def test_the_dtype_of_alpha_decides_nothing(alpha, save, run):
    lora = pair(rank=4, alpha=alpha, dtype=torch.float16)
    for tool in (LoraMerge([save(lora)]), LoraNormalize(save(lora))):
        result = run(tool)
        assert result.keys() == {DOWN, UP}
        same_bytes(result[UP], lora[UP] / 4)
    assert run(LoraResize(save(lora), rank=2))[UP].dtype == torch.float16


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_fp8_factors_are_widened(dtype, save, run):
    lora, base = pair(dtype=dtype, alpha=1.0), save({"blocks.0.proj.weight": torch.zeros(12, 10)})
    for tool in (LoraMerge([save(lora)]), LoraNormalize(save(lora)), LoraResize(save(lora))):
        result = run(tool)
        assert result[UP].dtype == torch.float16 and error(change(result), change(lora)) < 1e-3
    close(run(LoraApply(base, [save(lora)]))["blocks.0.proj.weight"], change(lora))
    under_a_scale = save(lora | {f"{UP}_scale": 0.5})
    with pytest.raises(ModelUtilsError, match="modelutils convert"):
        run(LoraMerge([under_a_scale]))
    close(change(run(LoraMerge([run(Convert(under_a_scale)).path]))), change(lora) / 2)


def stated(name="lora_adapter_metadata", **settings):
    return {name: json.dumps(settings)}


@pytest.mark.parametrize(
    ("metadata", "scale"),
    [
        (stated(**{"transformer.r": 4, "transformer.lora_alpha": 16, "text_encoder.lora_alpha": 1}), 4),
        (stated(lora_alpha=16, use_rslora=True), 8),
        (stated(lora_alpha=16, alpha_pattern={"roj": 1, "0.proj": 2}), 0.5),
        (stated(lora_alpha=16, alpha_pattern={r"^blocks\.\d\.proj": 12}), 3),
        (stated("lora_config", r=4, lora_alpha=8), 2),
        ({"lora_alpha": "2", "lora_rank": "4"}, 0.5),
        ({"adapter_config.json": json.dumps({"lora_alpha": 16, "r": 4, "peft_type": "LORA"})}, 4),
    ],
)
def test_alpha_in_settings(metadata, scale, save, run, tmp_path):
    root, key = "transformer.blocks.0.proj", "blocks.0.proj.weight"
    lora = pair(root, rank=4, suffixes=PEFT)
    path = save(lora, metadata)
    if config := metadata.get("adapter_config.json"):
        (tmp_path / "adapter_config.json").write_text(config, "utf-8-sig")
        close(change(run(LoraMerge([save(lora)])), root), change(lora, root))  # a stranger in the same folder
        path = path.rename(tmp_path / "adapter_model.safetensors")
    expected, converted = scale * change(lora, root), run(Convert(path, dtype="fp32")).path
    tools = [LoraResize(path), LoraResize(path, exclude="proj"), LoraNormalize(path), LoraMerge([converted])]
    for tool in tools:
        result = run(tool)
        close(change(result, root), expected)
        assert f"applies the input at {1 / scale:.3g} times" in str(result.report)
        close(change(run(LoraMerge([result.path])), root), expected)  # and it is not applied twice
    close(run(LoraApply(save({key: torch.zeros(12, 10)}), [path]))[key], expected)


def test_a_renamed_adapter_takes_the_settings_beside_it_only_if_they_fit_it(save, run, tmp_path):
    root = "base_model.model.blocks.0.proj"
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 16}')
    for rank, scale in ((4, 4), (2, 1)):
        lora = pair(root, rank=rank, suffixes=PEFT)
        close(change(run(LoraMerge([save(lora)])), root), scale * change(lora, root))


def test_an_alpha_tensor_beats_settings_and_kohyas_record_of_one_is_only_pointed_out(save, run):
    lora, bare = pair(alpha=1.0), pair()
    close(change(run(LoraMerge([save(lora, stated(lora_alpha=16))]))), change(lora))
    merged = run(LoraMerge([save(bare, {"ss_network_alpha": "1.0", "ss_network_dim": "2"})]))
    close(change(merged), change(bare))
    assert "ss_network_alpha" in str(merged.report)
    for metadata in (stated(lora_alpha="many"), stated(lora_alpha=1, alpha_pattern=[1]), {"lora_config": "{"}):
        with pytest.raises(ModelUtilsError, match=r"no number|corrupt"):
            run(LoraMerge([save(bare, metadata)]))


@pytest.mark.parametrize("suffix", ["", ".weight", ".default.weight"])
def test_pefts_dora(suffix, save, run):
    weight, lengths, lora = torch.randn(12, 10), torch.rand(12) + 2, pair(alpha=3.0, suffixes=PEFT)
    base, path = save({"blocks.0.proj.weight": weight}), save(lora | {f"{ROOT}.lora_magnitude_vector{suffix}": lengths})
    expected = torch.nn.functional.normalize(weight + change(lora)) * lengths[:, None]
    for dora in (path, run(LoraResize(path)).path, run(LoraNormalize(path)).path):
        applied = run(LoraApply(base, [dora]))
        close(applied["blocks.0.proj.weight"], expected)
        assert "ComfyUI ignores the magnitudes" in str(applied.report)
    merged = run(LoraMerge([path], base=base, strength=0.5))
    close(change(merged, "diffusion_model.blocks.0.proj"), (expected - weight) / 2)


def test_a_lora_fits_an_inpainting_model_but_for_its_first_layer(save, run):
    lora, ends = pair(), pair("lora_unet_img_in", (12, 4))
    fill = save({"blocks.0.proj.weight": torch.zeros(12, 10), "img_in.weight": torch.zeros(12, 24)})
    applied, merged = run(LoraApply(fill, [save(lora | ends)])), run(LoraMerge([save(lora | ends)], base=fill))
    close(applied["blocks.0.proj.weight"], change(lora))
    assert not applied["img_in.weight"].any() and len(merged) == 2
    assert list(applied.report.notes.values()) == [{"lora_unet_img_in"}]
    with pytest.raises(ModelUtilsError, match="does not fit"):
        run(LoraApply(fill, [save(ends)]))


FAMILIES = [
    ["lora_unet_down_blocks_0_attentions_0_proj_in", "lora_unet_output_blocks_3_1_proj_out"],
    ["lora_unet_double_blocks_0_img_attn_proj", "transformer.single_transformer_blocks.0.proj_out"],
    ["diffusion_model.blocks.0.self_attn.q", "transformer.blocks.1.attn1.to_k"],
    ["diffusion_model.layers.0.attention.to_q", "lora_unet_noise_refiner_0_feed_forward_w1"],
]


def test_loras_for_different_models_are_refused_even_if_they_share_a_text_encoder(save):
    text = pair("lora_te_text_model_encoder_layers_0_mlp_fc1")
    files = [(family, save(pair(root) | text)) for family, roots in enumerate(FAMILIES) for root in roots]
    for (ours, one), (theirs, other) in itertools.combinations(files, 2):
        with nullcontext() if ours == theirs else pytest.raises(ModelUtilsError, match="different models"):
            LoraMerge([one, save(text), other]).run(dry_run=True)


def test_low_bit_factors_are_copied_or_refused(save, run):
    bare = {key: (value * 40).to(torch.int8) for key, value in pair().items()}
    scaled = bare | {f"{ROOT}.alpha": 1.0}
    other = save(pair("lora_unet_other"))
    for tool in (LoraMerge([save(bare), other]), LoraResize(save(bare), rank=1)):
        same_bytes(run(tool)[UP], bare[UP])
    base = save({"blocks.0.proj.weight": torch.ones(12, 10)})
    refused = [LoraMerge([save(scaled), other]), LoraMerge([save(bare)], strength=2), LoraNormalize(save(scaled))]
    for tool in [*refused, LoraMerge([save(bare), save(pair())]), LoraApply(base, [save(scaled)])]:
        with pytest.raises(ModelUtilsError, match=r"low-bit factors.*full-precision"):
            tool.run(dry_run=True)


def test_folding_a_small_alpha_does_not_underflow_fp16(save, run):
    lora = pair(rank=128, alpha=1.0, dtype=torch.float16)
    lora[UP] /= 2000
    assert error(change(run(LoraMerge([save(lora)]))), change(lora)) < 1e-6


def test_strengths_per_input_text_encoder_and_block(save, run):
    text = "text_model.encoder.layers.0.mlp.fc1"
    layers = {f"lora_unet_blocks_{n}_proj": f"model.diffusion_model.blocks.{n}.proj.weight" for n in (1, 2, 10)}
    layers[f"lora_te1_{text.replace('.', '_')}"] = f"conditioner.embedders.0.transformer.{text}.weight"
    first, second = ({key: value for root in layers for key, value in pair(root).items()} for _ in range(2))
    rules = [r"(blocks\.1\.) strength:3 strength2:0", "(blocks_2_) strength1:-1"]
    options = {"strength": [2, -1], "text_strength": [0.5, 0], "rules": rules}
    base, paths = save({key: torch.zeros(12, 10) for key in layers.values()}), [save(first), save(second)]
    merged, applied = run(LoraMerge(paths, **options)), run(LoraApply(base, paths, **options))
    for (root, key), (one, two) in zip(layers.items(), [(6, 0), (-2, -1), (2, -1), (0.5, 0)], strict=True):
        close(change(merged, root), one * change(first, root) + two * change(second, root))
        close(applied[key], change(merged, root))


def test_patterns_take_whole_layers_and_never_delete_from_the_base(save, run):
    first, second = (pair(alpha=1.0) | pair("lora_unet_blocks_1_proj") for _ in range(2))
    merged = run(LoraMerge([save(first), save(second)], exclude="0_proj.alpha", discard="1_proj.lora_up"))
    assert merged.keys() == {DOWN, UP}
    close(change(merged), change(first))
    base = {f"blocks.{n}.proj.weight": torch.zeros(12, 10) for n in (0, 1)}
    applied = run(LoraApply(save(base), [save(first)], discard="blocks.1"))
    assert [bool(applied[key].any()) for key in base] == [True, False]


def test_what_is_left_out_is_reported(save, run):
    lora = save(pair() | pair("lora_unet_unknown") | {"bundle_emb.x.clip_l": torch.ones(2)})
    base = save({"blocks.0.proj.weight": torch.zeros(12, 10)})
    report = str(run(LoraApply(base, [lora])).report)
    assert "lora_unet_unknown" in report and "bundle_emb.x.clip_l" in report
    assert "lora_unet_unknown.lora_up.weight" in run(LoraMerge([lora], base=base))


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (pair("lora_unet_elsewhere"), "matches nothing"),
        (pair(shape=(10, 12)), r"\[10, 12\].*does not fit"),
        ({DOWN: torch.ones(2, 10)}, "lacks its 'up' tensor"),
        (pair() | {UP: torch.ones(12, 3)}, "do not fit together"),
        (pair(alpha=float("nan")), "alpha .* holds NaN"),
        (pair() | pair("diffusion_model.blocks.0.proj"), "two names"),
        ({f"{ROOT}.oft_blocks": torch.ones(3, 3, 3)}, "does not fit"),
        (pair() | {f"{ROOT}.lora_magnitude_vector": torch.ones(10)}, "do not fit together"),
        ({"weight": torch.ones(2)}, "is not a LoRA"),
    ],
)
def test_bad_loras(lora, message, save, run):
    base = save({"blocks.0.proj.weight": torch.zeros(12, 10)})
    for tool in (LoraApply(base, [save(lora)]), LoraMerge([save(pair()), save(lora)], base=base)):
        with pytest.raises(ModelUtilsError, match=message):
            run(tool)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (pair() | {f"{ROOT}.dora_scale": torch.ones(12, 1)}, {}, "--base"),
        (pair(shape=(12, 11)), {}, "different models"),
        (pair(), {"strength": [1, 2, 3]}, "3 values of strength for 2"),
        (pair("lora_unet_other"), {"mismatch": "error"}, "not in every input"),
        (pair(), {"method": "cwb", "preset": "balanced_mean"}, "another method"),
    ],
)
def test_bad_merges(other, options, message, save):
    with pytest.raises(ModelUtilsError, match=message):
        LoraMerge([save(pair()), save(other)], **options).run(dry_run=True)


def test_normalising_needs_alphas_that_belong_to_factors(save, run):
    with pytest.raises(ModelUtilsError, match="no alphas"):
        run(LoraNormalize(save(pair())))
    with pytest.raises(ModelUtilsError, match=r"no factors: stray\.alpha"):
        run(LoraNormalize(save(pair(alpha=1.0) | {"stray.alpha": 1.0})))
