"""Consensus-Weighted Blending against its worked results."""

import pytest
import torch

from modelutils import EmbeddingCoalesce, EmbeddingMerge, LoraMerge, Merge, ModelUtilsError
from modelutils.maths import cwb, presets

from .samples import KOHYA, ROOT, change, close, pair

DOWN, UP = (ROOT + suffix for suffix in KOHYA)
FIRST = {DOWN: [[1.0, 0, 1], [0, 2, 1]], UP: [[1.0, 0], [1, 2]]}
SECOND = {DOWN: [[0.0, -1, -1]], UP: [[-1.0], [-3]], f"{ROOT}.alpha": 0.5}
ROWS = [[1.0, 2, 3], [2.0, 1, 0], [-1.0, 1, 2]]


@pytest.mark.parametrize(
    ("preset", "count", "expected"),
    [
        ("default", 3, [0.58965, 1.44079, 1.96874]),
        ("robust_medn", 3, [0.65536, 1.56433, 2.21319]),
        ("robust_medn", 2, [1.73684, 1.26316, 0.78947]),
        ("selective_mean", 3, [0.58983, 1.64612, 2.44772]),
        ("varied_mean_rn_softcb", 3, [0.84226, 1.70843, 2.06464]),
        ("diverse_medn_rn_dsc_softcb", 3, [1.10092, 1.78262, 1.87112]),
    ],
)
def test_dense(preset, count, expected, save, run):
    models = [save({"w": [row]}) for row in ROWS[:count]]
    close(run(Merge(*models, mode="cwb", preset=preset))["w"], [expected], 1e-4)
    loras = [save({DOWN: [row], UP: [[4.0]], f"{ROOT}.alpha": 0.25}) for row in ROWS[:count]]
    close(run(LoraMerge(loras, method="delta-cwb", preset=preset))[f"{ROOT}.diff"], [expected], 1e-4)


@pytest.mark.parametrize(
    ("preset", "down", "up"),
    [
        ("default", [[1, 0, 1], [0, 1.53965, 0.98012]], [[1, 0.29405], [1, 1.76626]]),
        ("direct_idx_medn_rn_softcb", [[0, -1, -1], [0, 2, 1]], [[-0.47361, 0], [-1.42082, 2]]),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_mixed_ranks(preset, down, up, order, save, run):
    merged = run(LoraMerge([save(FIRST), save(SECOND)][::order], method="cwb", preset=preset))
    assert merged.keys() == {DOWN, UP}
    close(merged[DOWN], down, 1e-4)
    close(merged[UP], up, 1e-4)
    if preset == "default":
        assert merged.report.figures["match score"] == {ROOT: pytest.approx(0.9)}


def test_an_explicit_zero_contributes_but_absence_and_unmatched_zero_components_do_not(save, run):
    inputs = [save(FIRST), save(pair("lora_unet_elsewhere"))]
    zeros = run(LoraMerge(inputs, method="cwb", mismatch="zeros"))
    close(zeros[DOWN], [[0.5, 0, 0.5], [0, 1, 0.5]])
    close(zeros[UP], [[0.5, 0], [0.5, 1]])
    close(run(LoraMerge(inputs, method="cwb"))[DOWN], FIRST[DOWN])
    # A genuine component of zeros joins one group, not all; the other group is left alone.
    genuine = run(LoraMerge([save(FIRST), save({DOWN: [[0.0, 0, 0]], UP: [[0.0], [0]]})], method="cwb"))
    close(genuine[DOWN], [[0.5, 0, 0.5], [0, 2, 1]])


def test_a_small_lora_matches_any_component_of_the_largest(save, run):
    large = pair(rank=8, shape=(64, 64))
    small = {DOWN: -3 * large[DOWN][[7, 4]], UP: -large[UP][:, [7, 4]]}
    merged = run(LoraMerge([save(small), save(large)], method="cwb"))
    close(merged[DOWN], large[DOWN] * torch.tensor([1, 1, 1, 1, 2, 1, 1, 2])[:, None])
    close(merged[UP], large[UP])


def test_the_first_of_equal_ranks_sets_the_order(save, run):
    first = pair(rank=3, shape=(64, 64))
    second = {DOWN: first[DOWN].flip(0), UP: first[UP].flip(1)}
    close(run(LoraMerge([save(second), save(first)], method="cwb"))[DOWN], second[DOWN])


def test_global_scale_goes_on_up_only_and_spares_the_common_prefix(save, run):
    first, second = pair(rank=3), pair(rank=3)
    second[DOWN][0], second[UP][:, 0] = first[DOWN][0], first[UP][:, 0]
    inputs = [save(first), save(second)]
    plain, scaled = (
        run(LoraMerge(inputs, method="cwb", config=f"preserve_common_prefix:on global_scale:{scale}"))
        for scale in (1, 2)
    )
    close(scaled[DOWN], plain[DOWN])
    close(scaled[UP], plain[UP] * torch.tensor([1, 2, 2]))
    close(change(run(LoraMerge([inputs[0]] * 2, method="cwb", config="preserve_common_prefix:on"))), change(first))
    dense = [save({"w": [[1.0, 2], [x, x], [5, 5]]}) for x in (1, 3)]
    merged = run(Merge(*dense, mode="cwb", config="preserve_common_prefix:on, global_scale:2"))
    close(merged["w"], [[1, 2], [4, 4], [10, 10]])


@pytest.mark.parametrize("seed", range(20))
def test_matching_is_greedy_with_ties_to_the_lowest_indices(seed):
    torch.manual_seed(seed)
    scores = torch.randint(-2, 4, (9, 1 + seed % 9)) / 4
    expected = {}
    for score, row, column in sorted((-float(s), i, j) for i, line in enumerate(scores) for j, s in enumerate(line)):
        if -score >= 0.25 and row not in expected and column not in expected.values():
            expected[row] = column
    assert dict(zip(*(side.tolist() for side in cwb.match(scores, 0.25, 0)), strict=True)) == expected


@pytest.mark.parametrize("count", range(1, 7))
def test_absent_members_change_nothing(count):
    blender = cwb.Blender(presets.DENSE["diverse_medn_rn_dsc_softcb"])
    present = torch.rand(count, 20, 1) < 0.6
    present[0] = True
    members = torch.randn(count, 20, 5) * present
    close(blender.consensus(list(members)), members.median(0).values)
    alone = [blender.blend(list(members[present[:, row, 0], row, None])) for row in range(20)]
    close(blender.blend(list(members), present), torch.cat(alone))


def test_embeddings(save, run):
    inputs = [save({"emb_params": [[1.0, 0], [0, 1], [-1, 1]]}), save({"<token>": [[1.0, 3], [2, 1]]})]
    merged = run(EmbeddingMerge(inputs, preset="balanced_sim_mean"))
    close(merged["emb_params"], [[1.51596, 0.51596], [0.51026, 2.02052], [-1, 1]], 1e-4)
    with pytest.raises(ModelUtilsError, match="differ in width"):
        run(EmbeddingMerge([inputs[0], save({"emb_params": torch.ones(2, 3)})]))


def test_coalescing(save, run):
    x, y, z = torch.eye(3)
    path = save({"clip_l": torch.stack([x, y, 3 * x, z, z + y / 10]), "clip_g": torch.stack([x, x, x])})
    everything = run(EmbeddingCoalesce(path, window=1))
    close(everything["clip_l"][:2], torch.stack([y, 2 * x]))
    close(everything["clip_l"][2], z + y / 20, 1e-3)
    close(everything["clip_g"], x[None])
    assert len(run(EmbeddingCoalesce(path, window=0.25))["clip_l"]) == 4
    assert len(run(EmbeddingCoalesce(path, window=1, vectors=4))["clip_l"]) == 4
    assert len(run(EmbeddingCoalesce(path, window=1, similarity=0.999))["clip_l"]) == 4


def test_boundaries(save, run):
    start, end, x, noise = torch.eye(4)
    first, second = (save({"e": torch.stack(rows)}) for rows in ([start, x, end], [noise, 2 * start, 3 * x, end]))
    with pytest.raises(ModelUtilsError, match="boundary vector"):
        run(EmbeddingMerge([first, second], boundaries=True))
    close(run(EmbeddingMerge([first, second], boundary_reference=first))["e"], torch.stack([start, 2 * x, end]))
