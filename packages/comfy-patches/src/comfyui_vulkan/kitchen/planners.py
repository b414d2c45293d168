"""Plans comfy-kitchen's rope and adaptive-norm functions. It passes arguments by name, so the names are its own."""

from dataclasses import dataclass

from vk_runtime.kernels.core.expression import Result, formula
from vk_runtime.kernels.core.plan import Plan
from vk_runtime.kernels.core.storage import require_floats
from vk_runtime.kernels.core.view import Unsupported, View
from vk_runtime.kernels.norm.rows import Mode, normalise_rows
from vk_runtime.kernels.rotary.rotate import Norm, rotate


def adaptive_norm(mode: Mode, plan: Plan, x: View, scale: View, shift: View, eps: float) -> View:
    require_floats(x.dtype, scale.dtype, shift.dtype)
    if not x.rank:
        raise Unsupported("no rows")
    out = plan.empty(x.shape, x.dtype)
    modulated = formula("fma(x, 1.0 + scale, shift)", x=Result(), scale=scale, shift=shift)
    normalise_rows(plan, mode, x, x.shape[-1], out, modulated, eps)
    return out


@dataclass(frozen=True)
class Rope:
    """One of the four variants of each rope function."""

    halves: bool
    in_place: bool

    def one(self, plan: Plan, x: View, freqs_cis: View, scale: View | None = None, epsilon: float = 1e-6) -> View:
        if not self.halves and x.rank > 2 and freqs_cis.rank > 2 and 1 != x.shape[2] < freqs_cis.shape[2]:
            freqs_cis = freqs_cis.narrow(2, 0, x.shape[2])  # made for a longer sequence
        out = self._output(plan, x)
        rotate(plan, x, freqs_cis, out, self.halves, Norm(scale, epsilon) if scale else None)
        return out

    def two(self, plan: Plan, xq: View, xk: View, freqs_cis: View) -> tuple[View, View]:
        return self.one(plan, xq, freqs_cis), self.one(plan, xk, freqs_cis)

    def two_normalised(
        self,
        plan: Plan,
        q: View,
        k: View,
        freqs_cis: View,
        q_scale: View,
        k_scale: View | None,
        epsilon: float,
        rot_dim: int = 0,
    ) -> list[View]:
        sides = [(q, q_scale), (k, k_scale or q_scale)]
        if rot_dim in (0, *q.shape[-1:]):
            return [self.one(plan, x, freqs_cis, scale, epsilon) for x, scale in sides]
        return [self._partly(plan, x, freqs_cis, Norm(scale, epsilon), rot_dim) for x, scale in sides]

    def _partly(self, plan: Plan, x: View, freqs_cis: View, norm: Norm, length: int) -> View:
        """Normalises whole rows, and rotates their first `length` elements."""
        require_floats(x.dtype)
        if norm.gain.shape != x.shape[-1:] or not 0 < length < x.shape[-1]:
            raise Unsupported("invalid arguments")
        out = self._output(plan, x)
        scaled = formula("x * gain", x=Result(), gain=norm.gain)
        normalise_rows(plan, Mode.RMS_NORM, x, x.shape[-1], out, scaled, norm.epsilon)
        first = out.narrow(-1, 0, length)
        rotate(plan, first, freqs_cis, first, self.halves)
        return out

    def _output(self, plan: Plan, x: View) -> View:
        return x if self.in_place else plan.empty(x.shape, x.dtype, x.order)
