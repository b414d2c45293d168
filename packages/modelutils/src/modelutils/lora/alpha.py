"""Alpha normalisation, and the change that a normalised patch stands for. Every tool reads patches through here."""

import math

import torch
from torch import Tensor

from modelutils.lora.keys import Patch, flat
from modelutils.maths.slabs import LowRank, Matrix
from modelutils.storage.source import Tensors

_CARRIERS = ("up", "hada_w1_a", "lokr_w1", "lokr_w1_a", "value")  # the first that a patch has takes its scale


def scale(patch: Patch, tensors: Tensors) -> float:
    """alpha / rank, or 1 without an alpha. A LoKr has a rank only if one of its sides is factored."""
    parts = patch.parts
    ranked = ["down", "hada_w1_b", *(f"{side}_b" for side in ("lokr_w2", "lokr_w1") if side not in parts)]
    rank = next((parts[role].spec.shape[0] for role in ranked if role in parts), None)
    if "alpha" not in parts or rank is None:
        return 1.0
    alpha = tensors[parts["alpha"]].float().item()
    if not math.isfinite(alpha):
        raise ArithmeticError(f"{parts['alpha']} is {alpha}")
    return alpha / rank


def normalised(patch: Patch, tensors: Tensors, strength: float = 1.0) -> dict[str, Tensor]:
    """Takes the patch's factors out of `tensors`, in fp32, with its scale and the strength folded into one of them."""
    factor = strength * scale(patch, tensors)
    parts = {role: tensors.pop(ref).float() for role, ref in patch.parts.items() if ref in patch.factors}
    if factor != 1:
        parts[next(role for role in _CARRIERS if role in parts)] *= factor
    return parts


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
