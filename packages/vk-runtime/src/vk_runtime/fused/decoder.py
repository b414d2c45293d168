"""A language model's layer for one new token, as three operators where the model calls 27.

Generation is bound by the host's time for each operator. Only the middle one, attention, changes shape between tokens.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from ..backend.planning import planned
from ..kernels.core.expression import Result, formula
from ..kernels.core.plan import Plan
from ..kernels.core.view import View
from ..kernels.norm.rows import Mode, normalise_rows
from ..kernels.rotary.rotate import Norm, rotate
from .transformer import Projection, gated, split_heads

Gain = tuple[Any, float] | None
"""An RMS norm's gain and epsilon, where the model has that norm."""


class DecoderWeights(NamedTuple):
    attention_input_norm: Gain
    query_key_value: tuple[Projection, ...]
    """Three layers, or one that gives all three."""
    query_norm: Gain
    key_norm: Gain
    output: Projection
    attention_output_norm: Gain
    mlp_input_norm: Gain
    gate_up: tuple[Projection, ...]
    """Two layers, or one that gives both."""
    activation: str
    """A row of the elementwise formulas, such as "silu"."""
    down: Projection
    mlp_output_norm: Gain


_BEFORE_ATTENTION = DecoderWeights._fields.index("output")


class Decoder:
    """`linear(plan, x, *projection)` plans a linear layer, so the weights may be in any format."""

    def __init__(self, linear: Callable[..., View]) -> None:
        self._linear = linear
        self._before, self._after = planned(self._before_attention), planned(self._after_attention)

    def __call__(
        self, x: Tensor, weights: DecoderWeights, rotations: Tensor, keys: Tensor, values: Tensor, seen: range
    ) -> Tensor:
        """The token fills the last place of `seen` in the caches, which are [batch, heads, tokens, size]."""
        key_place, value_place = keys.narrow(2, seen[-1], 1), values.narrow(2, seen[-1], 1)
        query = self._before(x, rotations, key_place, value_place, *weights[:_BEFORE_ATTENTION])
        keys, values = keys.narrow(2, seen.start, len(seen)), values.narrow(2, seen.start, len(seen))
        attended = functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
        return self._after(x, attended, *weights[_BEFORE_ATTENTION:])

    def _before_attention(
        self, plan: Plan, x: View, rotations: View, key_place: View, value_place: View, *weights: Any
    ) -> View:
        norm, projections, query_norm, key_norm = weights
        x, (_, heads, _, size) = _normalise(plan, x, norm), key_place.shape
        parts = [self._linear(plan, x, *projection) for projection in projections]
        if len(parts) == 1:
            parts = _split(parts[0], parts[0].shape[-1] - 2 * heads * size, heads * size, heads * size)
        query, key, value = (split_heads(part, size) for part in parts)
        plan.elementwise(value_place, value)
        rotate(plan, key, rotations, key_place, True, key_norm and Norm(*key_norm))
        out = plan.empty(query.shape, x.dtype)
        rotate(plan, query, rotations, out, True, query_norm and Norm(*query_norm))
        return out

    def _after_attention(self, plan: Plan, x: View, attended: View, *weights: Any) -> View:
        output, attention_norm, norm, projections, activation, down, mlp_norm = weights
        joined = plan.reshape(attended, (x.shape[0], 1, attended.count // x.shape[0]))
        x = _add(plan, x, _normalise(plan, self._linear(plan, joined, *output), attention_norm))
        normalised = _normalise(plan, x, norm)
        parts = [self._linear(plan, normalised, *projection) for projection in projections]
        gate, up = parts if len(parts) == 2 else _split(parts[0], *[parts[0].shape[-1] // 2] * 2)
        hidden = gated(plan, activation, gate, up)
        return _add(plan, x, _normalise(plan, self._linear(plan, hidden, *down), mlp_norm))


def _split(view: View, *widths: int) -> list[View]:
    starts = itertools.accumulate(widths, initial=0)
    return [view.narrow(-1, start, width) for start, width in zip(starts, widths, strict=False)]


def _normalise(plan: Plan, x: View, norm: Gain) -> View:
    if norm is None:
        return x
    out, (gain, epsilon) = plan.empty(x.shape, x.dtype), norm
    normalise_rows(plan, Mode.RMS_NORM, x, x.shape[-1], out, formula("x * gain", x=Result(), gain=gain), epsilon)
    return out


def _add(plan: Plan, x: View, change: View) -> View:
    return plan.elementwise(plan.empty(x.shape, x.dtype), formula("x + change", x=x, change=change))
