"""Diffusion models whose GGUF file has Diffusers' names, and so q, k and v apart where ComfyUI fuses them."""

import itertools

import comfy.model_detection
import torch
from torch import Tensor

from comfyui_vulkan.lowbit.gguf_tensor import stacked

_ROWS = 1 << 32  # a row's label is its matrix's number times this, plus its own


def under_native_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """ComfyUI's converter would unpack each matrix that it joins or reorders.

    It moves only whole rows. So it is given a column of labels for each matrix, and the rows then follow their labels.
    """
    matrices = [tensor for tensor in weights.values() if tensor.dim() == 2]
    first_labels = itertools.count(0, _ROWS)
    labelled = {
        key: torch.arange(len(tensor))[:, None] + next(first_labels) if tensor.dim() == 2 else tensor
        for key, tensor in weights.items()
    }
    converted = comfy.model_detection.convert_diffusers_mmdit(labelled, "")
    if converted is None:
        return weights
    return {
        key: _gathered(key, tensor[:, 0], matrices) if tensor.dim() == 2 else tensor
        for key, tensor in converted.items()
    }


def _gathered(key: str, labels: Tensor, matrices: list[Tensor]) -> Tensor:
    runs = []
    for run in labels.tensor_split((labels.diff() != 1).nonzero().flatten() + 1):
        number, first = divmod(int(run[0]), _ROWS)
        if not 0 <= number < len(matrices) or first + len(run) > len(matrices[number]):
            raise ValueError(f"The file lacks a part of {key}.")
        runs.append(matrices[number][first : first + len(run)])
    return stacked(runs)
