"""Tuning keeps what is right and fast, and later plans use it."""

import pytest
import torch
import torch.nn.functional as F

import vk_runtime
from runtime.checks import assert_close, check, seeded
from vk_runtime import tuning
from vk_runtime.kernels.attention.blocks import MatrixBlock, PortableBlock
from vk_runtime.kernels.gemm import tiles
from vk_runtime.kernels.gemm.engines import Engine, Tile
from vk_runtime.kernels.gemm.tiles import Pace, Problem

GOOD, WRONG, BROKEN = Tile(32, 32, 8, 8, 8), Tile(32, 32, 8, 6, 8), Tile(32, 32, 8, 16, 16)


def test_tuning_rejects_faulty_tiles_and_its_winner_outlives_the_device(open_device, monkeypatch, tmp_path):
    monkeypatch.setattr(tiles, "candidates", lambda *_: [WRONG, BROKEN, GOOD])
    open_device(VKRT_TIER="baseline", VKRT_CACHE=str(tmp_path))
    heard = []
    product, *attention = tuning.tune(progress=lambda *counts: heard.append(counts))
    assert list(product.kept) == [repr(GOOD)]
    assert "wrong result" in product.rejected[repr(WRONG)]
    assert "did not compile" in product.rejected[repr(BROKEN)]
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
def test_large_tiles_serve_large_products_and_a_deep_small_one_is_split(problem, rows, split):
    paces = {Tile(128, 128, 16, 16, 16): Pace(1.0, 1.5, 30), Tile(64, 64, 16, 16, 8): Pace(0.8, 2.0, 30)}
    _, tile, parts = tiles.choose(problem, paces, Engine.PLAIN, units=36)
    assert (tile.rows, parts > 1) == (rows, split)


@pytest.mark.parametrize(
    ("tier", "tile", "block"),
    [
        ("matrix", Tile(32, 32, 16, 2, 2), MatrixBlock(32, 16, 2)),
        ("portable", Tile(64, 64, 16, 8, 8), PortableBlock(Tile(64, 64, 16, 8, 8, rolled=True))),
    ],
)
def test_several_runs_of_sums_to_a_thread_as_on_real_cards(open_device, tier, tile, block):
    open_device(reports={"transposing_loads": True}, VKRT_TIER=tier)
    a, b = seeded(70, 40, dtype=torch.float16), seeded(72, 40, dtype=torch.float16)
    assert_close(tuning._multiply(a.to("vk"), b.to("vk"), tile), a.double() @ b.double().T)
    inputs = [seeded(2, 75, 16, dtype=torch.float16, seed=seed) for seed in range(3)]
    expected = F.scaled_dot_product_attention(*(tensor.double() for tensor in inputs))
    assert_close(tuning._attend(*(tensor.to("vk") for tensor in inputs), block), expected, noise=2**-11)
