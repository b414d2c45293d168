"""Extraction and resizing against a full SVD."""

import pytest
import torch

from modelutils import LoraExtract, LoraResize, ModelUtilsError

from .samples import KOHYA, ROOT, change, close, error, pair, with_spectrum

LAYER, KEY = "diffusion_model.blocks.0.proj", "blocks.0.proj.weight"
DOWN, UP = (ROOT + suffix for suffix in KOHYA)
SPECTRUM = [10, 8, 6, 1, 0.9, 0.8, 0.7, 0.6]


@pytest.fixture
def extract(save, run):
    def difference(deltas, **options):
        base = {key: torch.randn_like(value) for key, value in deltas.items()}
        return run(LoraExtract(save({key: base[key] + deltas[key] for key in base}), save(base), **options))

    return difference


@pytest.mark.parametrize("decay", [0, 0.5, 1, 2])
@pytest.mark.parametrize("shape", [(300, 200), (200, 30, 3, 3), (200, 80, 3), (200, 10, 3, 3, 3)])
def test_extraction_is_within_two_percent_of_the_best(decay, shape, extract):
    values = 10 * torch.arange(1.0, 201) ** -decay
    delta = with_spectrum(values, (shape[0], torch.Size(shape[1:]).numel()))
    lora = extract({KEY: delta.reshape(shape)}, rank=16)
    assert lora[f"{LAYER}.lora_A.weight"].shape == (16, *shape[1:])
    actual = error(change(lora, LAYER), delta)
    assert actual < 1.02 * values[16:].norm() / values.norm()
    assert lora.report.error() == pytest.approx(actual, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "rank"),
    [
        ({"rank": 5}, 5),
        ({"rank_rule": "ratio"}, 3),
        ({"rank_rule": "ratio", "target": 12}, 5),
        ({"rank_rule": "ratio", "target": 12, "rank": 4}, 4),
        ({"rank_rule": "ratio", "min_rank": 6}, 6),
        ({"rank_rule": "cumulative"}, 5),
        ({"rank_rule": "quantile", "rank": 3, "target": 0.7}, 2),
        ({"rank_rule": "cumulative", "target": 1}, 8),
        ({"rank_rule": "frobenius"}, 3),
        ({"rank_rule": "frobenius", "target": 0.995}, 5),
        ({"rank_rule": "frobenius", "target": 1}, 8),
        ({"rank_rule": "knee"}, 4),
        ({"rank_rule": "cumulative-knee"}, 3),
    ],
)
def test_rank_rules(options, rank, extract, save, run):
    delta, mixing = with_spectrum(SPECTRUM, (20, 8)), torch.eye(8) + torch.randn(8, 8) / 10
    lora = {UP: delta @ mixing.inverse() * 4, DOWN: mixing, f"{ROOT}.alpha": 2.0}
    extracted, resized = extract({KEY: delta}, **options), run(LoraResize(save(lora), **options))
    assert len(extracted[f"{LAYER}.lora_A.weight"]) == len(resized[DOWN]) == rank
    assert resized[f"{ROOT}.alpha"] == rank / 4
    best = (torch.tensor(SPECTRUM[rank:]).norm() / delta.norm()).item()
    measured = [error(change(extracted, LAYER), delta), error(change(resized), delta), resized.report.error()]
    assert measured == pytest.approx([best] * 3, abs=1e-5)


def test_what_is_extracted_and_how(extract):
    deltas = {
        "a.weight": torch.randn(30, 30),
        "a.bias": torch.randn(30),
        "ruled.weight": torch.randn(30, 30),
        "conv.weight": torch.randn(30, 8, 3, 3),
        "thin.weight": torch.randn(4, 30),
        "same.weight": torch.zeros(30, 30),
        "faint.weight": torch.randn(30, 30) / 1e4,
    }
    lora = extract(deltas, rank=4, conv_rank=2, min_diff=0.01, rules="(ruled) rank:7")
    ranks = {key.split(".")[1]: len(value) for key, value in lora.items() if "lora_A" in key}
    assert ranks == {"a": 4, "ruled": 7, "conv": 2} and len(lora) == 7
    close(lora["diffusion_model.thin.diff"], deltas["thin.weight"])
    assert "--include-1d" in str(lora.report)
    close(extract(deltas, include_1d=True)["diffusion_model.a.diff_b"], deltas["a.bias"])


def test_a_learned_dora_finds_lengths_and_factors_that_a_plain_one_misses(save, run):
    base = torch.randn(60, 90)
    tuned = (base + with_spectrum([30.0, 20, 10], base.shape)) * (1 + torch.randn(60, 1) / 10)
    errors = []
    for options in ({"dora": True}, {"learn": 1}, {"learn": 30}):
        dora = run(LoraExtract(save({KEY: tuned}), save({KEY: base}), rank=3, **options))
        weight = (base + change(dora, LAYER)) * dora[f"{LAYER}.dora_scale"] / base.norm(dim=1, keepdim=True)
        errors.append(error(weight - base, tuned - base))
        assert dora.report.error() == pytest.approx(errors[-1], abs=1e-5)
    assert errors[0] > errors[1] > 0.1 and errors[2] < 1e-4


@pytest.mark.parametrize("shape", [(200, 300), (300, 200)])
def test_values_that_fall_steeply_are_still_resolved(shape, save, run):
    delta = with_spectrum(10.0 ** -torch.arange(8.0), shape)
    lora = run(LoraExtract(save({KEY: delta}), save({KEY: delta * 0}), rank=5))
    assert [error(change(lora, LAYER), delta), lora.report.error()] == pytest.approx([1e-5] * 2, rel=0.05)


def test_a_truncated_dora_reports_its_error_in_the_weight(save, run):
    base, delta = torch.randn(40, 30), torch.randn(40, 30) / 2
    dora = run(LoraExtract(save({KEY: base + delta}), save({KEY: base}), rank=8, dora=True))
    weight = (base + change(dora, LAYER)) * dora[f"{LAYER}.dora_scale"] / base.norm(dim=1, keepdim=True)
    assert dora.report.error() == pytest.approx(error(weight - base, delta), rel=1e-4)


@pytest.mark.parametrize(
    ("key", "root"),
    [
        ("encoder.block.0.layer.0.SelfAttention.q", "encoder.block.0.layer.0.SelfAttention.q"),
        ("model.language_model.embed_tokens", "model.embed_tokens"),
    ],
)
def test_text_encoder_names(key, root, extract):
    assert f"text_encoders.transformer.{root}.lora_B.weight" in extract({f"{key}.weight": torch.randn(9, 9)}, rank=2)


@pytest.mark.parametrize(
    ("tuned", "options", "message"),
    [
        ({KEY: torch.ones(9, 9)}, {}, "nothing to write"),
        ({KEY: torch.ones(9, 8)}, {}, "has shape"),
        ({KEY: torch.full((9, 9), torch.nan)}, {}, "NaN or infinity"),
        ({"other.weight": torch.ones(9, 9)}, {}, "no layer in common"),
        ({KEY: torch.ones(9, 9).to(torch.uint8), f"{KEY}_scale": 1.0}, {}, "is quantised"),
        ({KEY: torch.ones(9, 9)}, {"target": 0.5}, "takes no target"),
        ({KEY: torch.ones(9, 9)}, {"rank_rule": "frobenius", "target": 90}, "at most 1"),
    ],
)
def test_refusals(tuned, options, message, save, run):
    with pytest.raises(ModelUtilsError, match=message):
        run(LoraExtract(save(tuned), save({KEY: torch.ones(9, 9)}), rank=2, **options))


def test_resizing_never_multiplies_the_factors_out_nor_invents_an_alpha(save, run):
    lora = pair(shape=(200_000, 200_000), rank=3)  # 160 GB as a matrix
    lora[UP][:, 2] = 0
    resized = run(LoraResize(save(lora), rank=2))
    assert resized.keys() == {DOWN, UP}
    close(resized[UP][:50] @ resized[DOWN][:, :50], lora[UP][:50] @ lora[DOWN][:, :50], 1e-4)


def test_rank_never_grows_and_an_empty_layer_shrinks_to_the_least(save, run):
    lora = pair(rank=3) | {key: value * 0 for key, value in pair("lora_unet_empty", rank=3).items()}
    resized = run(LoraResize(save(lora), rank=64))
    assert [len(resized[key]) for key in (DOWN, "lora_unet_empty.lora_down.weight")] == [3, 1]
