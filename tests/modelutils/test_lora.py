"""Merging and applying LoRAs: alpha, strengths, methods and refusals."""

import pytest
import torch

from modelutils import LoraApply, LoraMerge, LoraNormalize, LoraResize, ModelUtilsError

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


def test_low_bit_factors_are_copied_or_refused(save, run):
    bare, scaled = pair(dtype=FP8), pair(dtype=FP8, alpha=1.0)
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
        (pair(alpha=float("nan")), "alpha .* is nan"),
        (pair() | pair("diffusion_model.blocks.0.proj"), "two names"),
        ({f"{ROOT}.oft_blocks": torch.ones(3, 4, 4)}, "is OFT"),
        (pair() | {f"{ROOT}.lora_magnitude_vector": torch.ones(12)}, "PEFT's form"),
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
