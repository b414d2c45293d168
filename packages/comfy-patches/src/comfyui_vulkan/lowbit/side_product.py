"""Plain LoRAs as two thin matrices beside a weight."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import comfy
import torch
from torch import Tensor

from comfyui_vulkan.fingerprints import Guard
from comfyui_vulkan.patching import Editor

_RANK_STEP = 8  # keeps the rows of `up` aligned
_guards: list[Guard] = []


def allow(model_patcher: ModuleType, edit: Editor) -> None:
    """For as long as ComfyUI's arithmetic for a LoRA is the one that is restated here."""
    lora = model_patcher.comfy.lora.weight_adapter.LoRAAdapter
    _guards[:] = [edit.guard((model_patcher.LowVramPatch, "__call__"), (lora, "calculate_weight"))]


def factors(functions: Sequence[Any], weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...] | None:
    """(down, up) on the weight's device, if a layer's weight functions only add their product to it."""
    if not (_guards and _guards[0].holds()):
        return None
    if any(type(function) is not comfy.model_patcher.LowVramPatch for function in functions):
        return None
    last, wanted = functions[-1], (dtype, weight.device, *functions[:-1])
    if getattr(last, "factors_for", None) != wanted:
        patches = [patch for function in functions for patch in function.patches[function.key]]
        joined = _joined(patches, *weight.shape)
        last.factors = joined and tuple(factor.to(dtype).to(weight.device) for factor in joined)
        last.factors_for = wanted
    return last.factors


def is_plain_lora(patch: tuple[Any, ...]) -> bool:
    if len(patch) != 5 or type(patch[1]) is not comfy.weight_adapter.LoRAAdapter:
        return False
    _, adapter, model_strength, _, function = patch
    return model_strength == 1 and function is None and all(part is None for part in adapter.weights[3:])


def _joined(patches: Sequence[tuple[Any, ...]], rows: int, depth: int) -> tuple[Tensor, Tensor] | None:
    """The patches side by side along the rank. One for a slice of the weight is zero elsewhere."""
    if not all(map(is_plain_lora, patches)):
        return None
    total = -(-sum(len(patch[1].weights[1]) for patch in patches) // _RANK_STEP) * _RANK_STEP
    downs, ups, first = torch.zeros(total, depth, device="cpu"), torch.zeros(rows, total, device="cpu"), 0
    for strength, adapter, _, offset, _ in patches:
        up, down, alpha = adapter.weights[:3]
        rank = len(down)
        places = [ups[:, first : first + rank], downs[first : first + rank]]
        if offset is not None:
            places[offset[0]] = places[offset[0]].narrow(*offset)
        if [place.shape for place in places] != [up.flatten(1).shape, down.flatten(1).shape]:
            return None  # ComfyUI reports it
        places[0].copy_(up.flatten(1)).mul_(strength * (1 if alpha is None else alpha / rank))
        places[1].copy_(down.flatten(1))
        first += rank
    return downs, ups
