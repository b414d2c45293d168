"""Alpha normalisation, and the change that a normalised patch stands for. Every tool reads patches through here."""

import math

import torch
from torch import Tensor

from modelutils.lora.keys import Patch, flat, is_old_glora
from modelutils.maths import adapters
from modelutils.maths.slabs import LowRank, Matrix
from modelutils.storage.source import Tensors

_CARRIERS = ("up", "hada_w1_a", "lokr_w1", "lokr_w1_a", "value")  # the first that a patch has takes its scale


def scale(patch: Patch, tensors: Tensors) -> float:
    """alpha / rank, or 1 without an alpha. A LoKr has a rank only if one of its sides is factored."""
    parts = patch.parts
    ranked = ["down", "hada_w1_b", *(f"{side}_b" for side in ("lokr_w2", "lokr_w1") if side not in parts)]
    if patch.kind == "glora":
        ranked = ["a1" if _is_old(patch) else "a2"]
    rank = next((parts[role].spec.shape[0] for role in ranked if role in parts), None)
    return patch.stated_scale if "alpha" not in parts or rank is None else _alpha(patch, tensors) / rank


def _alpha(patch: Patch, tensors: Tensors) -> float:
    return tensors[patch.parts["alpha"]].float().item() if "alpha" in patch.parts else 0.0


def _is_old(patch: Patch) -> bool:
    return is_old_glora({role: ref.spec.shape for role, ref in patch.parts.items()})


def normalised(patch: Patch, tensors: Tensors, strength: float = 1.0) -> dict[str, Tensor]:
    """Takes the patch's factors out of `tensors`, in fp32, with its scale and the strength folded into one of them."""
    factor = strength * scale(patch, tensors)
    parts = {role: tensors.pop(ref).float() for role, ref in patch.parts.items() if ref in patch.factors}
    if factor != 1:  # a GLoRA is a sum of two products
        for role in ("a1", "b1") if patch.kind == "glora" else [next(role for role in _CARRIERS if role in parts)]:
            parts[role] *= factor
    return parts


def delta_to(weight: Tensor, patch: Patch, tensors: Tensors, strength: float) -> Tensor:
    """The change that an OFT or a GLoRA makes to this weight, as a matrix, yet to be multiplied by the strength."""
    parts = normalised(patch, tensors)
    if patch.kind == "glora":
        a1, a2, b1, b2 = (parts[role].flatten(1) for role in ("a1", "a2", "b1", "b2"))
        return adapters.glora(weight, a1, a2, b1, b2, _is_old(patch))
    blocks, rows, limit = parts["oft_blocks"], weight.reshape(len(weight), -1), _alpha(patch, tensors)
    if blocks.ndim == 3:  # ComfyUI passes over `rescale` here
        return adapters.oft(rows, blocks, limit, strength)
    rescale = tensors[patch.parts["rescale"]].float() if "rescale" in patch.parts else None
    return adapters.boft(rows, blocks, limit, strength, rescale)


def delta(patch: Patch, tensors: Tensors, strength: float = 1.0) -> Matrix:
    """The change, flattened to a matrix or a vector, and left as factors where it can be. Ignores `dora_scale`."""
    parts = normalised(patch, tensors, strength)
    match patch.kind:
        case "lora":
            down = parts["down"].flatten(1)
            if "mid" in parts:
                down = torch.einsum(
                    "ijk,jn->ink", parts["mid"].reshape(-1, len(down), math.prod(patch.shape[2:])), down
                )
            return LowRank(parts["up"].flatten(1), down.flatten(1))
        case "loha":
            return _side(parts, "hada_w1", "hada_t1").mul_(_side(parts, "hada_w2", "hada_t2"))
        case "lokr":
            outer, block = _side(parts, "lokr_w1", ""), _side(parts, "lokr_w2", "lokr_t2")
            return (outer[:, None, :, None] * block[None, :, None, :]).reshape(flat(patch.shape))
    return parts["value"].reshape(flat(patch.shape))


def _side(parts: dict[str, Tensor], name: str, core: str) -> Tensor:
    """One side of a LyCORIS product: stored whole, as two factors, or as those around a Tucker core."""
    if name in parts:
        return parts[name].flatten(1)
    a, b = parts[f"{name}_a"], parts[f"{name}_b"].flatten(1)
    if core not in parts:
        return a @ b
    return a.T @ torch.einsum("ij...,jn->in...", parts[core], b).flatten(1)
