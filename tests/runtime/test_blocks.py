"""The forms of attention that other cards use by default, on this one. The emulator runs AMD's; these are Intel's."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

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


def test_no_kernel_multiplies_by_a_constant_fragment():
    """Mesa before 25.3.6 miscompiles a constant A or B on Arc B."""
    sources = [
        file.read_text() for file in Path(blocks.__file__).parents[1].rglob("*") if file.suffix in (".comp", ".glsl")
    ]
    fragments = {name for text in sources for name in re.findall(r"#define (\w+) coopmat<.*gl_MatrixUse[AB]>", text)}
    assert len(fragments) >= 2
    assert not any(re.search(rf"\b({'|'.join(fragments)})\(", text) for text in sources)
