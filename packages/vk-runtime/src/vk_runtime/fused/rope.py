"""Rotary embeddings, with the RMS norm that may come before them."""

from ..backend.planning import planned
from ..kernels.core.expression import Result, formula
from ..kernels.core.plan import Plan
from ..kernels.core.storage import require_floats
from ..kernels.core.view import Unsupported, View
from ..kernels.norm.rows import Mode, normalise_rows
from ..kernels.rotary.rotate import Norm, rotate


class Rope:
    """Multiplies pairs of elements by 2x2 matrices. A pair is two neighbours or, with `halves`, one from each half."""

    def __init__(self, halves: bool, in_place: bool) -> None:
        self.halves, self.in_place = halves, in_place
        self.one, self.two, self.two_normalised = planned(self._one), planned(self._two), planned(self._two_normalised)

    def _one(self, plan: Plan, x: View, matrices: View, scale: View | None = None, epsilon: float = 1e-6) -> View:
        if not self.halves and x.rank > 2 and matrices.rank > 2 and 1 != x.shape[2] < matrices.shape[2]:
            matrices = matrices.narrow(2, 0, x.shape[2])  # made for a longer sequence
        out = self._output(plan, x)
        rotate(plan, x, matrices, out, self.halves, Norm(scale, epsilon) if scale else None)
        return out

    def _two(self, plan: Plan, xq: View, xk: View, matrices: View) -> tuple[View, View]:
        return self._one(plan, xq, matrices), self._one(plan, xk, matrices)

    def _two_normalised(
        self,
        plan: Plan,
        q: View,
        k: View,
        matrices: View,
        q_scale: View,
        k_scale: View | None,
        epsilon: float,
        rot_dim: int = 0,
    ) -> list[View]:
        sides = [(q, q_scale), (k, k_scale or q_scale)]
        if rot_dim in (0, *q.shape[-1:]):
            return [self._one(plan, x, matrices, scale, epsilon) for x, scale in sides]
        return [self._partly(plan, x, matrices, Norm(scale, epsilon), rot_dim) for x, scale in sides]

    def _partly(self, plan: Plan, x: View, matrices: View, norm: Norm, length: int) -> View:
        """Normalises whole rows, and rotates their first `length` elements."""
        require_floats(x.dtype)
        if norm.gain.shape != x.shape[-1:] or not 0 < length < x.shape[-1]:
            raise Unsupported("invalid arguments")
        out = self._output(plan, x)
        scaled = formula("x * gain", x=Result(), gain=norm.gain)
        normalise_rows(plan, Mode.RMS_NORM, x, x.shape[-1], out, scaled, norm.epsilon)
        first = out.narrow(-1, 0, length)
        rotate(plan, first, matrices, first, self.halves)
        return out

    def _output(self, plan: Plan, x: View) -> View:
        return x if self.in_place else plan.empty(x.shape, x.dtype, x.order)
