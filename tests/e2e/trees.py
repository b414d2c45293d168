"""Copies of the pinned ComfyUI, changed in the ways that its releases change."""

import os
import shutil
from pathlib import Path

COMFYUI = Path(os.environ["COMFYUI_PATH"])

# A file, a text in it, and what that becomes.
CHANGES = [
    # Bodies, of a function that we restate and of a callee
    ("comfy/ldm/modules/attention.py", "return x * F.gelu(gate)", "return 3 * x * F.gelu(gate)"),
    ("comfy/ldm/modules/attention.py", "    q = q.unsqueeze(3).reshape(b,", "    q = 3 * q.unsqueeze(3).reshape(b,"),
    # Parameters
    ("comfy/ops.py", "(linear, x, input_act):", "(linear, x, input_act, residual=None):"),
    ("comfy/model_management.py", "torch_free_too=False):", "torch_free_too=False, fresh=False):"),
    ("comfy/model_management.py", "get_free_memory(torch_dev)", "get_free_memory(torch_dev, False, True)"),
    ("comfy/model_management.py", "allowed_dtypes=[]):", "allowed_dtypes=[], *, family):"),
    ("comfy/sd.py", "(self.device, self.working_dtypes)", "(self.device, self.working_dtypes, family=0)"),
    ("comfy/k_diffusion/sampling.py", "default_noise_sampler(x, seed=None)", "default_noise_sampler(x, *, seed)"),
    ("execution.py", "pending_async_nodes, ui_outputs):", "pending_async_nodes, ui_outputs, *, assets):"),
    ("execution.py", "pending_async_nodes, ui_node_outputs)", "pending_async_nodes, ui_node_outputs, assets=None)"),
    # Names
    ("comfy/model_patcher.py", "_load_list", "_list_for_loading"),
    ("comfy/model_management.py", "MIN_WEIGHT_MEMORY_RATIO", "LEAST_WEIGHT_SHARE"),
    ("comfy/ldm/krea2/model.py", "RMSNorm", "ZeroCentredNorm"),
]


def copy_of_comfyui(folder):
    unneeded = shutil.ignore_patterns("__pycache__", "blueprints", "tests*", "comfy_api_nodes")
    return shutil.copytree(COMFYUI, folder / "ComfyUI", ignore=unneeded, copy_function=shutil.copyfile)


def rewrite(tree, file, old, new):
    text = (tree / file).read_text()
    assert old in text, f"{file} has no {old!r}"
    (tree / file).write_text(text.replace(old, new))
