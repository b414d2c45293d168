"""Layouts that came after the pinned comfy-kitchen, as the newer one makes and reads them."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from qlinear.newest_kitchen import compare

VERSION = "0.2.45"


@pytest.mark.network
@pytest.mark.slow
def test_w3a8_to_w6a8_stay_packed_and_decode_as_in_their_library(tmp_path):
    install = ["install", "--quiet", "--no-compile", "--no-deps", "--platform", "any", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", "pip", *install, f"comfy-kitchen=={VERSION}"], check=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(compare, tmp_path).result()
