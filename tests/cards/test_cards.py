"""A slice of `scripts/test -s cards`: each engine once, on a card that it serves, and proof that the check can fail.

Debian's backport of Mesa moves on, and with it every count and spill. So it serves only for what Debian 13's own lacks.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cards import mesa

pytestmark = pytest.mark.network
ROOT = Path(__file__).parents[2]


def check(card, stage, *names, release="debian13"):
    """Each of `names` is a pattern that some kernel must match. Returns what was printed."""
    command = [sys.executable, "-m", "benchmarks.cards", card, "--mesa", release, "--stage", stage]
    result = subprocess.run(
        [*command, "-k", "|".join(f"^{name}" for name in names)], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for name in names:
        assert re.search(f"  {name}", result.stdout), f"nothing matches {name}"
    return result.stdout


def ceiling(printed, name):
    """Products a slot, and how many times the least that the banks of shared memory are busy."""
    found = re.search(rf"([\d.]+) products a slot.* ([\d.]+) of the least  ceiling-gemm {name}", printed)
    return float(found[1]), float(found[2])


def last_line_of(script, card):
    python, environment = mesa.python_on(mesa.CARDS[card], "debian13")
    command = [*python, "-m", f"tests.cards.{script}"]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_fp32_on_gfx803():
    printed = check("gfx803", "execute", "(gemm|lowbit-Q4_K|ceiling-gemm) fp32-fma float16 128x64")
    assert 0.9 < ceiling(printed, "fp32")[0] < 1


def test_packed_fp16_on_gfx900():
    printed = check("gfx900", "execute", "(conv|ceiling-gemm) packed-fp16 float16 128x64", "attention-40 packed")
    assert 1.6 < ceiling(printed, "packed")[0] < 2


def test_dot2_and_dot4_on_gfx906():
    printed = check(
        "gfx906",
        "execute",
        "(lowbit-nvfp4|ceiling-gemm) fp16-dot2 float16",
        "(lowbit-int8-convrot|ceiling-gemm|attention-64-masked) int8-dot4",
        release="newest",
    )
    assert 1.8 < ceiling(printed, "fp16-dot2")[0] < 2
    assert 3.7 < ceiling(printed, "int8-dot4")[0] < 4


def test_matrix_cores_on_rdna3_without_bank_conflicts():
    names = "(conv-strided|attention-128|ceiling-gemm) fp16-matrix", "lowbit-e4m3 int8-matrix"
    assert ceiling(check("RDNA3", "execute", *names, release="newest"), "fp16-matrix")[1] == 1


def test_matrix_cores_on_rdna4():
    check("RDNA4", "execute", "(gemm-whole|attention-80-causal) bf16-matrix", "gemm-odd int8-matrix", release="newest")


@pytest.mark.parametrize(
    ("card", "attention", "release"),
    [pytest.param("ArcA", "fp32-fma float16", "debian13", marks=pytest.mark.slow), ("ArcB", "fp16-matrix", "newest")],
)
def test_nothing_spills_on_intel(card, attention, release):
    names = "conv fp16-matrix", "gemm-gated (int8-matrix|fp32-fma float32)", f"attention-(64|128-masked) {attention}"
    counted = re.findall(r"(\d\.\d\d)  gemm-gated fp32-fma", check(card, "compile", *names, release=release))
    assert 0.6 < float(*counted) < 1


def test_a_tile_that_spills_is_passed_over():
    for unheeded, heeded in last_line_of("overrated", "IrisXe").values():
        assert unheeded > heeded == 0


def test_a_broken_opcode_or_kernel_is_caught():
    said = {name: " ".join(failures) for name, failures in last_line_of("sabotage", "gfx906").items()}
    assert said.pop("nothing") == ""
    assert "race for shared memory" in said.pop("barriers")
    assert "none of the launch's tensors" in said.pop("addition")
    assert all("the error is" in said[name] for name in ("multiply-add", "edge of K", "last step"))
