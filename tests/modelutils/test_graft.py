"""Grafting, against CWB's rule for two rows written out."""

import pytest
import torch

from modelutils import Graft, ModelUtilsError

from .samples import close, same_bytes

LAYERS = {"attn.qkv": (6, 4), "attn.proj": (4, 4), "ffn_up_gate": (8, 4), "ffn_down": (4, 4), "gate": (2, 4)}
MEAN = (
    "consensus_type:mean alignment_method:index similarity_threshold:-1 power_alpha:0 diversity_beta:0 rescale_norm:off"
)
PLAIN = {"attention_config": MEAN, "ffn_config": MEAN}


@pytest.fixture
def models():
    shapes = {f"layers.{n}.{name}.weight": shape for n in range(6) for name, shape in LAYERS.items()}
    shapes["token_refiner.blocks.4.attn.qkv.weight"] = (6, 4)
    return [{key: torch.randn(shape) for key, shape in shapes.items()} for _ in range(2)]


def changed(result, base):
    """Which rows of which layers."""
    assert {key: (v.shape, v.dtype) for key, v in result.items()} == {k: (v.shape, v.dtype) for k, v in base.items()}
    rows = {key: (result[key] != value).any(1).nonzero().flatten().tolist() for key, value in base.items()}
    return {key.removeprefix("layers.").removesuffix(".weight"): found for key, found in rows.items() if found}


def test_by_default_even_attention_and_all_feed_forward_after_two_blocks(models, save, run):
    base, donor = models
    result = run(Graft(*map(save, models)))
    attention = {f"{n}.attn.{name}" for n in (2, 4) for name in ("qkv", "proj")}
    assert changed(result, base).keys() == attention | {
        f"{n}.ffn_{x}" for n in range(2, 6) for x in ("up_gate", "down")
    }
    for key, centre, power in (("2.attn.qkv", torch.minimum, 2), ("3.ffn_down", lambda a, b: (a + b) / 2, 1)):
        a, b = base[f"layers.{key}.weight"], donor[f"layers.{key}.weight"]
        weights = [torch.cosine_similarity(x, centre(a, b)).clamp_min(0)[:, None] ** power for x in (a, b)]
        close(result[f"layers.{key}.weight"], (a * weights[0] + b * weights[1]) / sum(weights))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"attention_block_rule": "interleaved_odd", "attention_subpart": "value_and_output"},
            {"5.attn.qkv": [4, 5], "5.attn.proj": [0, 1, 2, 3]},
        ),
        (
            {"attention_block_rule": "all_after_protected", "attention_subpart": "output_only"},
            {"5.attn.proj": [0, 1, 2, 3]},
        ),
        ({"ffn_block_rule": "all_after_protected", "ffn_subpart": "up_only"}, {"5.ffn_up_gate": [0, 1, 2, 3]}),
        (
            {"ffn_block_rule": "back_half_only", "ffn_subpart": "down_only", "protect_early_blocks": 0},
            {f"{n}.ffn_down": [0, 1, 2, 3] for n in (3, 4, 5)},
        ),
        ({"include": r"\.gate"}, {"5.gate": [0, 1]}),
    ],
)
def test_rules_and_parts(options, expected, models, save, run):
    rules = {"attention_block_rule": "none", "ffn_block_rule": "none", "protect_early_blocks": 5}
    result = run(Graft(*map(save, models), **PLAIN | rules | options))
    assert changed(result, models[0]) == expected
    for name, rows in expected.items():
        key = f"layers.{name}.weight"
        close(result[key][rows], (models[0][key] + models[1][key])[rows] / 2)


def test_a_key_map_overrides_the_rules(models, save, run):
    base, donor = models
    lines = ["layers.5.gate.weight -> layers.0.gate.weight", "layers.4.attn = layers.1.attn"]
    result = run(Graft(*map(save, models), key_map=lines, protect_early_blocks=9, **PLAIN))
    assert changed(result, base).keys() == {"0.gate", "1.attn.qkv", "1.attn.proj"}
    close(
        result["layers.1.attn.qkv.weight"], (base["layers.1.attn.qkv.weight"] + donor["layers.4.attn.qkv.weight"]) / 2
    )
    refused = {"a -> b": "pairs no tensors", "layers.0": "expected 'donor -> base'", "": "--key-map"}
    for line, message in (refused | {"layers.1=layers.0\nlayers.2=layers.0": "two donors"}).items():
        with pytest.raises(ModelUtilsError, match=message):
            run(Graft(*map(save, models), key_map=line, protect_early_blocks=9))


def test_q_k_and_v_are_joined_and_cut(save, run):
    fused = {"layers.2.proj.qkv.weight": torch.randn(6, 4)}
    apart = {f"layers.2.proj.{part}.weight": torch.randn(2, 4) for part in "qkv"}
    mean = (torch.cat(list(fused.values())) + torch.cat(list(apart.values()))) / 2
    for base, donor in ((fused, apart), (apart, fused)):
        result = run(Graft(save(base), save(donor), **PLAIN))
        close(torch.cat([result[key] for key in base]), mean)


def test_a_donor_of_another_size_is_resampled_matched_by_rows_and_given_the_bases_norm(save, run):
    key, other = "blocks.2.mlp.fc1.weight", "blocks.0.mlp.fc1.weight"
    base = {key: torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]]), other: torch.randn(2, 4).half()}
    donor = {key: torch.tensor([[0.0, 4], [-1, -1], [4, 0]])}  # resampled, the last is [4, 3, 1, 0]
    result = run(Graft(save(base), save(donor), **PLAIN))
    blend = torch.tensor([[5.0, 4, 1, 0], [0, 1, 4, 5]])
    close(result[key], blend * 2 / blend.norm())
    same_bytes(result[other], base[other])
