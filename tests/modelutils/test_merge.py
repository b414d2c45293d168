"""The model merge modes against their formulas, in float64 and on whole tensors."""

import json
import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from modelutils import Merge, ModelUtilsError
from modelutils.maths import slabs, sparsify
from modelutils.maths.modes import MODES

from .samples import ROOT, change, close, pair, same_bytes

SHAPES = {"matrix": (40, 24), "kernel": (6, 4, 3, 3), "vector": (30,)}


@pytest.fixture(autouse=True)
def _many_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "_CPU_SLAB", 100)


@pytest.fixture
def models():
    return [{name: torch.randn(shape) for name, shape in SHAPES.items()} for _ in range(3)]


def likeness(a, b):
    return 1 - (b - a).abs() / (b - a).abs().max()


def trimmed(x, share):
    return x * (x.abs() >= x.abs().flatten().kthvalue(max(1, math.floor(share * x.numel()))).values)


def between(low, value, high):
    return (low < value) & (value < high)


def features(x, y, alpha, gamma, t):
    h = ((1 + torch.cosine_similarity(x, y, -1).unsqueeze(-1)) / 2) ** (15 * gamma)
    return x.lerp(y, alpha) * h.lerp(1 - h, t)


def slerp(a, b, t):
    angle = torch.cosine_similarity(a.flatten(), b.flatten(), 0).acos()
    return (((1 - t) * angle).sin() * a + (t * angle).sin() * b) / angle.sin()


def ties(a, b, c):
    x, y = trimmed(b - a, 0.4), trimmed(c - a, 0.4)
    return a + 0.9 * torch.where(x * y > 0, (x + y) / 2, torch.where(x.abs() > y.abs(), x, y))


def auto(a, b):
    v = likeness(a, b)
    return a + (b - a) * v**3 * between(v.mean() * 0.8, v, v.mean() * 1.2)


def smoothed(x):
    return torch.from_numpy(ndimage.gaussian_filter(ndimage.median_filter(np.asarray(x), size=3), sigma=1))


def soft(a, b, power, floor):
    return (b - a) * ((1 - likeness(a, b)) ** power).clamp(floor, 1)


CASES = [  # smoothness 1 and drop rate 0 take the chance out of the random modes
    ("weighted-sum", "", lambda a, b: (a + b) / 2),
    ("weighted-sum", "alpha=3", lambda a, b: b),
    (
        "weighted-sum-cutoff",
        "beta=0.9 gamma=0.7",
        lambda a, b: a + (b - a) / 2 * between(0.7, likeness(a, b).mean(0), 0.9),
    ),
    ("slerp", "alpha=0.3", lambda a, b: slerp(a, b, 0.3)),
    ("comparative-interpolation", "alpha=0.25 gamma=1", lambda a, b: a + (b - a) * likeness(a, b) ** 3),
    ("comparative-interpolation", "beta=1 gamma=1", lambda a, b: a + (b - a) * (1 - likeness(a, b))),
    (
        "manual-interpolation",
        "beta=0.7 gamma=0.9 delta=1",
        lambda a, b: a + (b - a) * likeness(a, b) * between(0.7, likeness(a, b).mean(0), 0.9),
    ),
    ("auto-interpolation", "alpha=0.25 beta=0.2 gamma=1", auto),
    ("dare", "alpha=0 beta=0.7", lambda a, b, c: a + 0.7 * (b - a + c - a)),
    ("dare-ties", "alpha=0 beta=0.3 gamma=2", lambda a, b: a + 2 * trimmed(b - a, 0.3)),
    ("dare-ties", "alpha=1", lambda a, b: a),
    ("enhanced-dare", "alpha=2 beta=0.1 gamma=1 delta=3", lambda a, b: a + 3 * soft(a, b, 2, 0.1)),
    ("enhanced-dare-ties", "zeta=1", lambda a, b: a + 0.99 * trimmed(soft(a, b, 2, 0.01), 0.5)),
    ("ties", "alpha=0.9 beta=0.4", ties),
    ("add-difference", "alpha=-2", lambda a, b, c: a - 2 * (b - c)),
    ("add-difference", "beta=1", lambda a, b, c: a + smoothed(b - c) / 2),
    ("train-difference", "", lambda a, b, c: a + 0.9 * (b - c) * (b - a).abs() / ((b - a).abs() + (b - c).abs())),
    ("extract-features", "beta=0.2", lambda a, b, c: a + 2 * features(b - a, c - a, 0.5, 0.5, 0.2)),
    ("add-dissimilarities", "gamma=0.1", lambda a, b, c: a + features(b, c, 0.5, 0.1, 1.0) / 2),
]


@pytest.mark.parametrize(("mode", "settings", "formula"), CASES, ids=[f"{mode} {text}" for mode, text, _ in CASES])
def test_mode(mode, settings, formula, models, save, run):
    models = models[: formula.__code__.co_argcount]
    merged = run(Merge(*map(save, models), mode=mode, **dict(item.split("=") for item in settings.split())))
    for name in SHAPES:
        close(merged[name], formula(*(model[name].double() for model in models)))


@pytest.mark.parametrize("mode", [*MODES, "cwb"])
def test_every_mode_does_something_by_default_and_copes_with_edge_cases(mode, models, save, run):
    edges = {
        "same": torch.ones(3, 3),
        "zero": torch.zeros(3, 3),
        "scalar": torch.tensor(2.0),
        "empty": torch.ones(0, 2),
    }
    count = MODES[mode].models[0] if mode in MODES else 2
    inputs = [model | edges | {"ids": torch.arange(5) + 2**40 * number} for number, model in enumerate(models[:count])]
    merged = run(Merge(*map(save, inputs), mode=mode))
    assert not merged["matrix"].equal(models[0]["matrix"])
    same_bytes(merged["ids"], inputs[0]["ids"])
    for name, value in edges.items():
        close(merged[name], value)


def test_random_masks_have_their_rate_and_differ_by_layer_and_seed(save, run, monkeypatch):
    a, b = (save({name: torch.full((100, 100), value) for name in "xy"}) for value in (0.0, 1.0))
    first, other = (run(Merge(a, b, mode="dare", alpha=0.75, beta=1, seed=seed)) for seed in (1, 2))
    assert first["x"].unique().tolist() == [0, 4]
    assert first["x"].mean() == pytest.approx(1, abs=0.06)
    assert not first["x"].equal(first["y"]) and not first["x"].equal(other["x"])
    monkeypatch.setattr(slabs, "_CPU_SLAB", 3333)
    assert run(Merge(a, b, mode="dare", alpha=0.75, beta=1, seed=1))["x"].equal(first["x"])


def test_noise_is_numpys_stream_however_it_is_cut(monkeypatch):
    monkeypatch.setattr(sparsify, "_DRAWS_AT_ONCE", 9)
    noise = sparsify.Noise(7, "layer")
    drawn = torch.cat([noise(torch.empty(count)) for count in (3, 47, 1, 30)])
    expected = torch.from_numpy(np.random.default_rng([7, *b"layer"]).random(200, np.float32))
    assert drawn.equal(expected[:81])
    bound = expected[90].item()
    assert noise.at_least(bound, torch.empty(119)).equal((expected[81:] >= bound).float())


@pytest.mark.parametrize("share", [1e-6, 0.2, 0.5, 0.51, 0.999, 1])
def test_the_trim_threshold_is_exact(share, monkeypatch):
    monkeypatch.setattr(sparsify, "_SAMPLE", 256)
    monkeypatch.setattr(slabs, "_CPU_SLAB", 3000)
    smooth = torch.randn(100, 100)
    sampled = torch.arange(256) * sparsify._SCATTER % 10_000
    misleading = smooth.flatten().index_fill(0, sampled, 0.01)
    for delta in (smooth, smooth * (torch.rand(100, 100) < 0.5), smooth.round(), smooth * 0, misleading):
        expected = delta.abs().flatten().kthvalue(max(1, math.floor(share * 10_000))).values.item()
        assert sparsify.trim_threshold(share, delta) == expected


def test_a_coefficient_that_is_held_within_bounds_is_named_even_in_a_rule(save):
    path = save({"w": [1.0]})
    for mode, name in (("weighted-sum", "alpha"), ("dare-ties", "beta")):
        notes = Merge(path, path, mode=mode, rules=f"(w) {name}:1.5").run(dry_run=True).notes
        assert [(what[:20], names) for what, names in notes.items()] == [("held between 0 and 1", {f"{name} 1.5"})]


def test_dtypes(save, run):
    a = {"half": torch.randn(50, 9).half(), "mixed": torch.randn(9).half(), "far": torch.tensor([6e4]).half()}
    b = {"half": torch.randn(50, 9).half(), "mixed": torch.randn(9), "far": torch.tensor([-6e4]).half()}
    merged = run(Merge(save(a), save(b), alpha=0.25))
    same_bytes(merged["half"], a["half"].double().lerp(b["half"].double(), 0.25).half())
    assert merged["mixed"].dtype == torch.float32 and merged["far"] == 3e4
    assert {value.dtype for value in run(Merge(save(a), save(b), dtype="bf16")).values()} == {torch.bfloat16}
    with pytest.raises(ModelUtilsError, match="far: the values are too large for fp16"):
        run(Merge(save(a), save(a), save(b), mode="add-difference"))


def test_missing_tensors(save, run):
    a, b = save({"both": [2.0], "only_a": [4.0]}), save({"both": [4.0], "only_b": [8.0]})
    merged = run(Merge(a, b))
    assert merged == {"both": 3, "only_a": 4}
    assert "only_a" in str(merged.report) and "only_b" in str(merged.report)
    assert run(Merge(a, b, mismatch="zeros"))["only_a"] == 2
    assert run(Merge(a, b, mode="cwb")) == {"both": 3, "only_a": 4, "only_b": 8}
    with pytest.raises(ModelUtilsError, match=r"only_a .* is missing"):
        run(Merge(a, b, mismatch="error"))
    with pytest.raises(ModelUtilsError, match="no tensor name in common"):
        run(Merge(a, save({"other": [1.0]})))


def test_mismatched_shapes(save, run):
    a, b = save({"w": torch.zeros(1, 4)}), save({"w": [[2.0, 6.0], [2.0, 6.0]]})
    with pytest.raises(ModelUtilsError, match=r"\[1, 4\] but .* \[2, 2\]"):
        Merge(a, b).run(dry_run=True)
    for shapes, expected in {"keep": [0, 0, 0, 0], "pad": [2, 6, 0, 0], "interpolate": [2, 3, 5, 6]}.items():
        close(run(Merge(a, b, alpha=1, shapes=shapes))["w"], [expected])


def test_a_checkpoint_merges_with_a_bare_diffusion_model(save, run):
    checkpoint = {"model.diffusion_model.w": [0.0], "first_stage_model.w": [1.0]}
    assert run(Merge(save(checkpoint), save({"w": [4.0]}))) == {"model.diffusion_model.w": 2, "first_stage_model.w": 1}


def test_patterns_and_rules(save, run):
    names = ["in.0.w", "in.1.w", "in.10.w", "out.0.w", "vae w"]
    a, b = (save({name: [value] for name in names}) for value in (0.0, 1.0))

    def merged(**options):
        return {name: value.item() for name, value in run(Merge(a, b, **options)).items()}

    assert merged(exclude=["vae w", "out"], discard=r"\.0\.") == {"in.1.w": 0.5, "in.10.w": 0.5, "vae w": 0}
    assert [name for name, value in merged(include="n.?.", glob=True).items() if value] == ["in.0.w", "in.1.w"]
    ruled = merged(rules="\r\n# blocks\r\n( in\\.(0|1)\\. ) a : 1, # early (two)\r\n(out) ALPHA=.25\r\n")
    assert [ruled[name] for name in names] == [1, 1, 0.5, 0.25, 0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": "in alpha:1"}, r"expected \(pattern\)"),
        ({"rules": "(in) alpha:0,5"}, "decimals take a point"),
        ({"rules": "(in) a:1 alpha:0"}, "set twice"),
        ({"rules": "(in) beta:1"}, "beta has no effect"),
        ({"rules": "(in) alpha:11"}, "from -10 to 10"),
        ({"rules": "(in) alpha:nan"}, "from -10 to 10"),
        ({"rules": ["(in) a:1", "(w) a:0"]}, "two rules"),
        ({"rules": "(out) a:1"}, "matches no layer"),
        ({"exclude": "*.w"}, "--glob"),
        ({"include": "typo"}, "no layer matches"),
        ({"include": "# in"}, "not a comment"),
        ({"mode": "add-difference"}, "takes 3 models"),
        ({"preset": "robust_medn"}, "--mode cwb"),
        ({"mode": "cwb", "config": "power:2"}, "power_alpha"),
    ],
)
def test_bad_options_are_refused_before_reading(options, message, save):
    path = save({"in.w": [1.0]})
    with pytest.raises(ModelUtilsError, match=message):
        Merge(path, path, **options).run(dry_run=True)


def test_metadata_is_the_first_inputs_with_provenance(save, run, tmp_path):
    from safetensors import safe_open

    a = save({"w": [1.0]}, {"title": "é", "modelspec.hash_sha256": "0x0"})
    with safe_open(run(Merge(a, save({"w": [1.0]}, {"title": "b"}), alpha=0.2)).path, "pt") as file:
        metadata = file.metadata()
    provenance = {"tool": "merge", "a": a.name, "b": "input1.safetensors", "alpha": 0.2}
    assert metadata | {"modelutils": json.loads(metadata["modelutils"])} == {"title": "é", "modelutils": provenance}


def test_loras_are_merged_by_their_changes(save, run):
    first, second = pair(rank=2, alpha=1.0), pair(rank=3)
    close(change(run(Merge(save(first), save(second), alpha=0.25))), 0.75 * change(first) + 0.25 * change(second))
    with pytest.raises(ModelUtilsError, match="lora merge"):
        run(Merge(save(first), save(second), mode="slerp"))
    with pytest.raises(ModelUtilsError, match="lora apply"):
        run(Merge(save({f"{ROOT}.weight": [1.0]}), save(second)))
