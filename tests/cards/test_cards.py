"""A slice of `scripts/test -s cards`: each engine once, on a card that it serves, and proof that the check can fail."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.cards import mesa

pytestmark = pytest.mark.network
ROOT = Path(__file__).parents[2]


def check(card, stage, *names):
    """Each of `names` is a pattern that some kernel must match. Returns what was printed."""
    command = [sys.executable, "-m", "benchmarks.cards", card, "--mesa", "newest", "--stage", stage]
    result = subprocess.run(
        [*command, "-k", "|".join(f"^{name}" for name in names)], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for name in names:
        assert re.search(f"  {name}", result.stdout), f"nothing matches {name}"
    return result.stdout


def ceiling(printed, name):
    return float(re.search(rf"([\d.]+) products a slot.*  ceiling-{name}", printed)[1])


def test_gfx803_computes_right():
    printed = check(
        "gfx803", "execute", r"(gemm|lowbit-Q4_K) fp32-fma float16 128x64", r"ceiling-gemm fp32-fma float16"
    )
    assert 0.9 < ceiling(printed, "gemm") < 1


def test_gfx906_computes_right():
    printed = check(
        "gfx906",
        "execute",
        r"(gemm|conv|lowbit-nvfp4|ceiling-gemm) fp16-dot2 float16 128x64",
        r"attention-64-masked fp16-dot2",
    )
    assert 1.8 < ceiling(printed, "gemm fp16-dot2") < 2


@pytest.mark.parametrize(("card", "operand"), [("RDNA3", "fp16"), ("RDNA4", "bf16")])
def test_matrix_cores_compute_right(card, operand):
    check(card, "execute", rf"(gemm-whole|conv-strided|lowbit-e4m3|attention-80-causal) {operand}-matrix")


def test_a_broken_opcode_or_kernel_is_caught():
    python, environment = mesa.python_on(mesa.CARDS["gfx906"], "newest")
    command = [*python, "-m", "tests.cards.sabotage"]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    said = {name: " ".join(failures) for name, failures in json.loads(result.stdout.splitlines()[-1]).items()}
    assert said.pop("nothing") == ""
    assert "race for shared memory" in said.pop("barriers")
    assert "none of the launch's tensors" in said.pop("addition")
    assert all("the error is" in said[name] for name in ("multiply-add", "edge of K", "last step"))
