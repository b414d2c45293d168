"""A layer of CLIP as one operator where the model calls 17. At 77 tokens the host's time is all that counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..backend.operators.norm import layer_norm
from ..backend.planning import planned
from ..kernels.core.expression import formula
from ..kernels.core.plan import Plan
from ..kernels.core.view import Unsupported, View
from .transformer import Projection, activated, attend_joined

Affine = tuple[Any, Any, float]
"""A layer norm's weight, bias and epsilon."""


class EncoderWeights(NamedTuple):
    attention_input_norm: Affine
    query_key_value: tuple[Projection, ...]
    heads: int
    output: Projection
    mlp_input_norm: Affine
    up: Projection
    activation: str
    """A row of the elementwise formulas, such as "gelu none", or "quick gelu"."""
    down: Projection


class Encoder:
    """`linear(plan, x, *projection)` plans a linear layer, so the weights may be in any format."""

    def __init__(self, linear: Callable[..., View]) -> None:
        self._linear, self._layer = linear, planned(self._plan)

    def __call__(self, x: Tensor, mask: Tensor | None, weights: EncoderWeights) -> Tensor:
        """Adds both branches to `x`, which is [batch, tokens, size], in place."""
        return self._layer(x, mask, *weights)

    def _plan(self, plan: Plan, x: View, mask: View | None, *fields: Any) -> View:
        if not x.contiguous:
            raise Unsupported("an input whose elements may overlap")
        weights, size = EncoderWeights(*fields), list(x.shape[-1:])

        def add(change: View) -> None:
            plan.elementwise(x, formula("x + change", x=x, change=change))

        normalised = layer_norm(plan, x, size, *weights.attention_input_norm)
        query, key, value = (self._linear(plan, normalised, *projection) for projection in weights.query_key_value)
        add(self._linear(plan, attend_joined(plan, query, key, value, weights.heads, mask), *weights.output))
        hidden = self._linear(plan, layer_norm(plan, x, size, *weights.mlp_input_norm), *weights.up)
        hidden = plan.elementwise(plan.empty(hidden.shape, hidden.dtype), activated(weights.activation, hidden))
        add(self._linear(plan, hidden, *weights.down))
        return x
