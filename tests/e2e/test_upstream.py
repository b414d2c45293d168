"""On a ComfyUI that has changed under our patches, the pictures are that ComfyUI's."""

import json
import re
import subprocess
import sys

import numpy as np

from e2e.prompts import short_prompt
from e2e.trees import copy_of_comfyui, rewrite
from testbed.server import psnr


def test_changed_arithmetic_is_followed(changed_server, stock, healthy, scaled):
    """Stock ComfyUI computes the same from a file in which the neighbouring weights are scaled."""
    factors = {"to_q.weight": 3, "ff.net.2.weight": 3}
    sampling = {"steps": 2, "sampler_name": "euler_ancestral"}
    expected = stock(short_prompt(scaled("checkpoints", "changed.safetensors", factors), **sampling))
    outcome = changed_server.run(short_prompt(**sampling))
    assert outcome.ran_on_gpu
    assert psnr(expected.tensor("pixels"), stock(short_prompt(**sampling)).tensor("pixels")) < 30
    np.testing.assert_allclose(outcome.tensor("pixels"), expected.tensor("pixels"), rtol=0, atol=1e-3)


def test_one_line_says_what_stood_aside(changed_server):
    changed_server.get("/system_stats")
    line = next(line for line in changed_server.log.splitlines() if "stood aside" in line)
    for words in (
        "fuse_geglu (comfy.ldm.modules.attention.GEGLU.forward has changed)",
        "attend_without_views (comfy.ldm.modules.attention._reshape_qkv_to_heads has changed)",
        "comfy.ops.linear_input_act has changed",
        "spread_offloaded_layers (ModelPatcher has no _load_list)",
        "keep_krea_norms_narrow (AttributeError",
    ):
        assert words in line
    assert not re.search("choose_dtypes|use_vulkan|resume_after_failure|log_each_prompt", line)


ON_A_CARD = """
import json, sys
from pathlib import Path
from unittest import mock
from comfyui_vulkan import launcher, selection, session

launcher.prepare(run := session.Session("auto", Path(sys.argv[1])))
with mock.patch.multiple(selection, distrust=lambda _: None, too_slow=lambda _: None):
    import comfy.model_management as management
    before = str(management.get_torch_device())
    import comfy.k_diffusion.sampling
print(json.dumps([before, str(management.get_torch_device()), management.should_use_fp16(), run.selection.why_cpu]))
"""


def test_required_patch_that_does_not_fit_leaves_the_cpu(tmp_path):
    tree = copy_of_comfyui(tmp_path)
    rewrite(tree, "comfy/k_diffusion/sampling.py", "default_noise_sampler", "renamed_noise_sampler")
    result = subprocess.run([sys.executable, "-c", ON_A_CARD, tree], capture_output=True, text=True, check=True)
    before, after, fp16, why = json.loads(result.stdout.splitlines()[-1])
    assert (before, after, fp16) == ("vk:0", "cpu", False)
    assert "seeds:match_noise does not fit this ComfyUI" in why
    assert why in result.stderr
