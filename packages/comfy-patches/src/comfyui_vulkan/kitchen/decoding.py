"""What an attention layer does for one new token between its projections, as one operator."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from vk_runtime.backend.planning import planned
from vk_runtime.kernels.attention.single import single_query
from vk_runtime.kernels.core.plan import Plan
from vk_runtime.kernels.core.storage import require_floats
from vk_runtime.kernels.core.view import View
from vk_runtime.kernels.rotary.rotate import Norm, rotate

_rotations = WeakIdKeyDictionary()


def rotations(cos: Tensor, sin: Tensor, negative_sin: Tensor) -> Tensor:
    """The 2x2 matrices for the tables of ComfyUI's language models, made once for all the layers that share them."""
    if (matrices := _rotations.get(cos)) is None:
        first, second = cos.chunk(2, dim=-1)
        matrices = _rotations[cos] = torch.stack([first, negative_sin, sin, second], dim=-1).unflatten(-1, (2, 2))
    return matrices


@planned
def attend(
    plan: Plan,
    query: View,
    key: View,
    value: View,
    keys: View,
    values: View,
    matrices: View,
    query_norm: tuple[View, float] | None,
    key_norm: tuple[View, float] | None,
) -> View:
    """The first three and the result are [batch, 1, heads * size].

    `keys` and `values` are the cache, [batch, heads, tokens, size]. The last token's place is filled here.
    """
    require_floats(query.dtype, key.dtype, value.dtype, keys.dtype, values.dtype)
    batch, shared_heads, tokens, size = keys.shape
    repeats = query.shape[-1] // key.shape[-1]

    def by_head(view: View) -> View:
        return view.split(-1, view.shape[-1] // size, size).move(2, 1)

    rotated, out = (plan.empty(query.shape, query.dtype) for _ in range(2))
    rotate(plan, by_head(query), matrices, by_head(rotated), True, query_norm and Norm(*query_norm))
    rotate(plan, by_head(key), matrices, keys.narrow(2, tokens - 1, 1), True, key_norm and Norm(*key_norm))
    plan.map(values.narrow(2, tokens - 1, 1), by_head(value))
    keys, values = (view.unsqueeze(2).expand((batch, shared_heads, repeats, tokens, size)) for view in (keys, values))
    single_query(plan, rotated, keys, values, size**-0.5, out)
    return out
