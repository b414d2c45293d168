"""The forms of attention that other cards use by default, on this one. The emulator runs AMD's."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import vk_runtime
from runtime.checks import check, seeded
from vk_runtime.kernels.attention import blocks
from vk_runtime.kernels.attention.workgroup import MmaBlock, SimtBlock
from vk_runtime.kernels.gemm.workgroup import Tile

LEAN = {
    "matrix": MmaBlock(m=16, n=16, subgroups=4, v_parts=2, shared_queries=True, lean=True),
    "portable": SimtBlock(Tile(m=16, n=128, k=8, workers_m=4, workers_n=32, rolled=True), slice=32, lean=True),
}


@pytest.mark.parametrize("tier", LEAN)
def test_lean_blocks(open_device, monkeypatch, tier):
    open_device(reports={"copies_carried_matrices": True}, VKRT_TIER=tier)
    monkeypatch.setattr(blocks, "ranked", lambda *_: [LEAN[tier]])
    query, key, value = (seeded(2, rows, 24, dtype=torch.float16, seed=rows) for rows in (37, 141, 141))
    key[:, 100:] *= 4  # so that the row max rises late
    noise = torch.finfo(torch.float16).eps / 2
    check(
        F.scaled_dot_product_attention, query, key, value.flip(1), seeded(37, 141) > -1, kind="attention", noise=noise
    )


def test_a_block_that_prefetches_keys_and_values_together(open_device, monkeypatch):
    open_device(VKRT_TIER="matrix")
    monkeypatch.setattr(blocks, "ranked", lambda *_: [MmaBlock(m=32, n=8, subgroups=4, prefetches_both=True)])
    query, key, value = (seeded(2, rows, 24, dtype=torch.float16, seed=rows) for rows in (37, 45, 45))
    check(F.scaled_dot_product_attention, query, key, value.flip(1), kind="attention", noise=2**-11)


def test_int8_in_slices_of_two_groups(open_device, monkeypatch):
    """The last tile ends after its first group. Each group of values has its own size."""
    open_device(VKRT_TIER="portable", VKRT_INT8="always")
    monkeypatch.setattr(
        blocks, "ranked", lambda *_: [replace(LEAN["portable"], tile=replace(LEAN["portable"].tile, k=32))]
    )
    query, key, value = (seeded(2, 141, 32, dtype=torch.float16, seed=seed) for seed in range(3))
    value[:, 64:128] *= 100
    result = vk_runtime.int8_attention(query.to("vk"), key.to("vk"), value.to("vk")).cpu().double()
    expected = F.scaled_dot_product_attention(query.double(), key.double(), value.double())
    assert vk_runtime.statistics.take()["gpu"]["int8 attention"] == 1
    assert ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.04


def test_no_kernel_multiplies_by_a_constant_fragment():
    """Mesa before 25.3.6 miscompiles a constant A or B on Arc B."""
    sources = [
        file.read_text() for file in Path(blocks.__file__).parents[1].rglob("*") if file.suffix in (".comp", ".glsl")
    ]
    fragments = {name for text in sources for name in re.findall(r"#define (\w+) coopmat<.*gl_MatrixUse[AB]>", text)}
    assert len(fragments) >= 2
    assert not any(re.search(rf"\b({'|'.join(fragments)})\(", text) for text in sources)
