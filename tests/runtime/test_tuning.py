"""Tuning keeps what is right and fast, and later plans use it."""

import pytest
import torch
import torch.nn.functional as F

import vk_runtime
from runtime.checks import assert_close, check, seeded
from vk_runtime import timing, tuning
from vk_runtime.kernels.attention.workgroup import Engines, MmaBlock, SimtBlock
from vk_runtime.kernels.gemm import cost_model, engines, tiles
from vk_runtime.kernels.gemm.cost_model import Problem, TileCost
from vk_runtime.kernels.gemm.workgroup import Tile

GOOD, WRONG, BROKEN = (
    Tile(m=32, n=32, k=8, workers_m=8, workers_n=8),
    Tile(m=32, n=32, k=8, workers_m=6, workers_n=8),
    Tile(m=32, n=32, k=8, workers_m=16, workers_n=16),
)


def test_tuning_rejects_faulty_tiles_and_its_winner_outlives_the_device(open_device, monkeypatch, tmp_path):
    monkeypatch.setattr(tiles, "candidates", lambda *_: [WRONG, BROKEN, GOOD])
    open_device(VKRT_TIER="baseline", VKRT_CACHE=str(tmp_path))
    heard = []
    gemm, *attention = tuning.tune(progress=lambda *counts: heard.append(counts))
    assert list(gemm.kept) == [repr(GOOD)]
    assert "wrong result" in gemm.rejected[repr(WRONG)]
    assert "did not compile" in gemm.rejected[repr(BROKEN)]
    assert all(len(outcome.kept) == 1 and not outcome.rejected for outcome in attention)
    assert heard == [(done + 1, len(heard)) for done in range(len(heard))]

    torch.vk.reset()
    with vk_runtime.profile() as profile:
        check(F.linear, seeded(300, 64), seeded(200, 64), kind="linear")
    assert any("by 32x32" in row.label for row in profile.rows)


@pytest.mark.parametrize(
    ("problem", "rows", "split"),
    [(Problem(1, 8192, 8192, 4096), 128, False), (Problem(1, 64, 64, 16384), 64, True)],
)
def test_large_tiles_serve_large_gemms_and_a_deep_small_one_is_split(problem, rows, split):
    costs = {
        Tile(m=128, n=128, k=16, workers_m=16, workers_n=16): TileCost(1.0, 1.5, 30),
        Tile(m=64, n=64, k=16, workers_m=16, workers_n=8): TileCost(0.8, 2.0, 30),
    }
    _, (tile, splits) = cost_model.choose(problem, costs, engines.FMA, units=36)
    assert (tile.m, splits > 1) == (rows, split)


@pytest.mark.parametrize(
    ("engine", "tile", "block"),
    [
        (engines.FP16_MATRIX, Tile(m=32, n=32, k=16, workers_m=2, workers_n=2), MmaBlock(m=32, n=16, subgroups=2)),
        (
            engines.FMA,
            Tile(m=64, n=64, k=16, workers_m=8, workers_n=8),
            SimtBlock(Tile(m=64, n=64, k=16, workers_m=8, workers_n=8, rolled=True)),
        ),
    ],
)
def test_several_runs_of_accumulators_to_a_thread_as_on_real_cards(open_device, engine, tile, block):
    open_device(reports={"transposing_loads": True})
    a, b = seeded(70, 40, dtype=torch.float16), seeded(72, 40, dtype=torch.float16)
    assert_close(timing.multiply(a.to("vk"), b.to("vk"), engine, tile), a.double() @ b.double().T)
    inputs = [seeded(2, 75, 16, dtype=torch.float16, seed=seed) for seed in range(3)]
    expected = F.scaled_dot_product_attention(*(tensor.double() for tensor in inputs))
    assert_close(
        timing.attend(*(tensor.to("vk") for tensor in inputs), Engines(engine, engine), block), expected, noise=2**-11
    )
