"""Undoes what ggml's writers do to shapes.

They drop leading dimensions of 1, give a scalar one dimension, and merge the first two of five. stable-diffusion.cpp
has also stored linear layers as 1x1 convolutions. None of this moves an element. Most shapes are restored from the
model's own once that is built; those by which ComfyUI recognises the model must be right before.
"""

import itertools
import operator
import re
from collections.abc import Sequence

from torch import Tensor

_WITH_LEADING_ONES = {
    re.compile(r"pos_embed|positional_encoding|img_emb\.emb_pos"): 3,
    re.compile(r"txtfusion\.projector\.weight"): 2,
}
_UNET_PROJECTION = re.compile(r"(.*\.\d+\.)proj_(?:in|out)\.weight")
_SD1_CONTEXT = 768  # the only UNets whose projections are convolutions


def is_reshaping(stored: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether one shape only merges dimensions of the other, or adds ones. A transpose does not."""
    ends = [{1, *itertools.accumulate(shape, operator.mul)} for shape in (stored, wanted)]
    return len(stored) != len(wanted) and max(ends[0]) == max(ends[1]) and (ends[0] <= ends[1] or ends[1] <= ends[0])


def recognisable(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A diffusion model's tensors, without a prefix, as ComfyUI's detection expects them."""
    shapes = {key: _original_shape(key, weights) for key in weights}
    return {
        key: tensor if shapes[key] == tensor.shape else tensor.reshape(shapes[key]) for key, tensor in weights.items()
    }


def _original_shape(key: str, weights: dict[str, Tensor]) -> tuple[int, ...]:
    shape = tuple(weights[key].shape)
    for names, rank in _WITH_LEADING_ONES.items():
        if names.fullmatch(key):
            return (1,) * (rank - len(shape)) + shape
    if (match := _UNET_PROJECTION.fullmatch(key)) and set(shape[2:]) <= {1}:
        keys = weights.get(f"{match[1]}transformer_blocks.0.attn2.to_k.weight")
        if keys is not None:
            return (*shape[:2], 1, 1) if keys.shape[1] == _SD1_CONTEXT else shape[:2]
    bias = weights.get(f"{key.removesuffix('weight')}bias") if key.endswith(".weight") else None
    outputs = bias.numel() if bias is not None else 0
    if outputs == 1 and len(shape) == 1 and shape[0] > 1:
        return (1, *shape)
    if outputs and len(shape) == 4 and outputs not in shape[:2] and shape[0] % outputs == 0:
        return (outputs, shape[0] // outputs, *shape[1:])
    return shape
