"""Consensus-Weighted Blending: each vector is weighted by how it relates to the consensus of its group."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from modelutils.maths.slabs import LowRank, Matrix, dense, slabs, slabwise

_FLOOR = 1e-8


@dataclass(frozen=True)
class Config:
    """The defaults are those of a custom configuration."""

    consensus_type: str = "median"
    alignment_method: str = "similarity"
    alignment_threshold: float = 0.0
    similarity_threshold: float = 0.0
    power_alpha: float = 2.0
    diversity_beta: float = 10.0
    rescale_norm: bool = True
    global_scale: float = 1.0
    dynamic_similarity_contrast: bool = False
    soft_comfort_bandpass: bool = True
    position_weight: float = 0.05
    preserve_common_prefix: bool = False

    def __str__(self) -> str:
        steps = {
            f"Weights vectors by their likeness to the {self.consensus_type}, to the power {self.power_alpha:g}": True,
            "pairs vectors by similarity": self.alignment_method == "similarity",
            f"drops pairs below {self.alignment_threshold:g}": self.alignment_threshold > 0,
            f"ignores vectors with a likeness below {self.similarity_threshold:g}": self.similarity_threshold > 0,
            f"holds back near copies (strength {self.diversity_beta:g})": self.diversity_beta > 0,
            "stretches the contrast": self.dynamic_similarity_contrast,
            "restores the mean length": self.rescale_norm,
        }
        return "; ".join(step for step, taken in steps.items() if taken) + "."


def unit(rows: Tensor) -> Tensor:
    return rows / rows.norm(dim=-1, keepdim=True).clamp_min(_FLOOR)


def match(scores: Tensor, threshold: float, position_weight: float) -> tuple[Tensor, Tensor]:
    """Greedy one-to-one matching, best pair first, as (reference indices, source indices).

    A pair that is best in both its row and its column would be taken sooner or later, so each round takes all such.
    """
    priority = scores = scores.cpu()
    if position_weight > 0:
        distance = torch.linspace(0, 1, scores.shape[0])[:, None] - torch.linspace(0, 1, scores.shape[1])
        sigma = max(1 - position_weight, 1 / max(scores.shape))
        priority = torch.lerp(scores, torch.exp(-0.5 * (distance / sigma) ** 2), position_weight)
    priority = priority.where(scores >= threshold, -torch.inf)
    rows, partner = torch.arange(len(scores)), torch.full((len(scores),), -1)
    while (priority > -torch.inf).any():
        best, column = priority.max(1)
        mutual = (priority.argmax(0)[column] == rows) & (best > -torch.inf)
        partner[mutual] = column[mutual]
        priority[mutual] = -torch.inf
        priority[:, column[mutual]] = -torch.inf
    return rows[partner >= 0], partner[partner >= 0]


def similarity(reference: Sequence[Tensor], source: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Cosines between all components, each given by one vector or by the two of a rank-one matrix.

    Also tells which pairs agree only once both of the source's vectors are negated.
    """
    cosines = torch.stack([unit(ours) @ unit(theirs).T for ours, theirs in zip(reference, source, strict=True)]).cpu()
    return cosines.prod(0), (cosines < 0).all(0) & (len(cosines) == 2)


def _common_prefix(*inputs: Matrix) -> int:
    """How many leading rows are equal in all inputs."""
    count = 0
    for first, *others in slabs(*inputs):
        same = torch.stack([torch.isclose(first, other, 1e-5, 1e-6) for other in others]).flatten(2).all(2).all(0)
        count += int(same.cpu().cumprod(0).sum())
        if not same.all():
            break
    return count


@dataclass
class Blender:
    """Blends one layer, and keeps the tallies for its report."""

    config: Config
    tally: Counter[str] = field(default_factory=Counter)

    def figures(self) -> dict[str, float]:
        ratios = {
            "share of components matched": ("matched", "offered"),
            "match score": ("score", "matched"),
            "share of groups that fell back to equal weights": ("fallbacks", "groups"),
            "norm of the blend relative to its inputs": ("norm out", "norm in"),
        }
        return {
            name: self.tally[part] / self.tally[whole] for name, (part, whole) in ratios.items() if self.tally[whole]
        }

    def consensus(self, members: Sequence[Tensor], present: Tensor | None = None) -> Tensor:
        """The element-wise mean, or the lower median. Absent members must be zero."""
        if self.config.consensus_type == "mean":
            return sum(members[1:], members[0]) / (len(members) if present is None else present.float().sum(0))
        ranked = list(members if present is None else torch.stack(list(members)).where(present, torch.inf))
        middle = (len(ranked) - 1) // 2
        for low in range(middle + 1):  # a selection network: many times faster than sorting along a short axis
            for high in range(low + 1, len(ranked)):
                ranked[low], ranked[high] = ranked[low].minimum(ranked[high]), ranked[low].maximum(ranked[high])
        median = ranked[middle]
        if present is not None:
            for index in range(middle):
                median = ranked[index].where((present.sum(0) - 1) // 2 == index, median)
        return median

    def blend(self, members: Sequence[Tensor], present: Tensor | None = None) -> Tensor:
        """Blends row i of every member into row i of the result, before the global scale.

        `present[m, i, 0]` says whether member m belongs to group i; where it does not, its row must be zero.
        """
        config, centre = self.config, self.consensus(members, present)
        norms = torch.stack([member.norm(dim=1, keepdim=True) for member in members])
        dots = torch.stack([(member * centre).sum(1, keepdim=True) for member in members])
        scores = dots / norms.clamp_min(_FLOOR) / centre.norm(dim=1, keepdim=True).clamp_min(_FLOOR)
        present = torch.ones_like(scores, dtype=torch.bool) if present is None else present
        equal = present.float() / present.float().sum(0)

        contrast = scores
        if config.dynamic_similarity_contrast:
            low, high = scores.where(present, torch.inf).amin(0), scores.where(present, -torch.inf).amax(0)
            contrast = torch.where(high > low, 0.7 + 0.3 * (scores - low) / (high - low + _FLOOR), scores)
        contrast = contrast.clamp(0, 1)
        weights = contrast.pow(config.power_alpha) * (present & (scores >= config.similarity_threshold))
        if config.diversity_beta > 0:
            weights *= ((1.5 if config.soft_comfort_bandpass else 1.001) - contrast).pow(config.diversity_beta)
        usable = weights.sum(0) > 0
        weights = torch.where(usable, weights / weights.sum(0), equal)

        result = members[0] * weights[0]
        for member, weight in zip(members[1:], weights[1:], strict=True):
            result.addcmul_(member, weight)
        norm, mean_norm = result.norm(dim=1, keepdim=True), (norms * equal).sum(0)
        if config.rescale_norm:
            result *= torch.where(norm > 0, mean_norm / norm, 1.0)
            norm = mean_norm * (norm > 0)
        sums = torch.stack([(~usable).float().sum(), norm.sum(), mean_norm.sum()]).tolist()
        self.tally.update(dict(zip(("fallbacks", "norm out", "norm in"), sums, strict=True)), groups=len(result))
        return result

    def dense(self, inputs: Sequence[Matrix], dtype: torch.dtype = torch.float32) -> Tensor:
        """Tensors of one shape: each slice of the first axis is a group."""

        def rows(*parts: Tensor) -> Tensor:
            if parts[0].ndim < 2:
                return self.consensus(parts) * self.config.global_scale
            return self.blend([part.flatten(1) for part in parts]).mul_(self.config.global_scale).reshape_as(parts[0])

        result = slabwise(rows, *inputs, dtype=dtype)
        if self.config.preserve_common_prefix and result.ndim > 1 and len(inputs) > 1:
            prefix = _common_prefix(*inputs)
            result[:prefix] = dense(inputs[0][:prefix])
        return result

    def embeddings(self, inputs: Sequence[Tensor], zeros: int = 0) -> Tensor:
        """Matrices with any numbers of rows. `zeros` more members, all zero, join every group."""
        return self._components([[rows] for rows in inputs], zeros)[0]

    def onto(self, rows: Tensor, others: Tensor) -> Tensor:
        """The same for two matrices, with as many rows as the first, even if the second has more."""
        return self._components([own := [rows], [others]], 0, own)[0]

    def factors(self, inputs: Sequence[LowRank], zeros: int = 0) -> LowRank:
        """Factor pairs of any ranks, alpha already folded in. Nothing is padded; the largest rank is the result's."""
        down, up = self._components([[pair.down, pair.up.T] for pair in inputs], zeros)
        return LowRank(up.T, down)

    def _components(
        self, inputs: Sequence[Sequence[Tensor]], zeros: int, reference: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Each input is one or two matrices whose rows k together are component k. The last takes the global scale."""
        reference = reference or max(inputs, key=lambda sides: len(sides[0]))
        prefix = 0
        if self.config.preserve_common_prefix and len(inputs) > 1:
            shortest = min(len(sides[0]) for sides in inputs)
            prefix = min(_common_prefix(*(rows[:shortest] for rows in side)) for side in zip(*inputs, strict=True))
        rest = [side[prefix:] for side in reference]
        members = [
            rest if sides is reference else self._aligned(rest, [side[prefix:] for side in sides]) for sides in inputs
        ]
        everywhere = torch.ones(len(rest[0]), 1, dtype=torch.bool, device=rest[0].device)
        present = torch.stack([everywhere if sides is rest else sides[-1] for sides in members] + [everywhere] * zeros)
        results = []
        for index, side in enumerate(reference):
            blended = self.blend([sides[index] for sides in members] + [torch.zeros_like(rest[index])] * zeros, present)
            scale = self.config.global_scale if index == len(reference) - 1 else 1.0
            results.append(torch.cat([side[:prefix], blended * scale]))
        return results

    def _aligned(self, reference: Sequence[Tensor], source: Sequence[Tensor]) -> list[Tensor]:
        """The source's sides with each component moved to its partner's row, then which rows have a partner."""
        selection = torch.zeros(len(reference[0]), len(source[0]))
        if self.config.alignment_method == "index":
            selection.fill_diagonal_(1)
        elif selection.numel():
            scores, flipped = similarity(reference, source)
            pairs = match(scores, self.config.alignment_threshold, self.config.position_weight)
            selection[pairs] = 1 - 2 * flipped[pairs].float()
            self.tally.update(
                {"matched": len(pairs[0]), "offered": len(source[0]), "score": scores[pairs].sum().item()}
            )
        device = source[0].device
        return [*(selection.to(device) @ side for side in source), (selection != 0).any(1, keepdim=True).to(device)]

    def coalesce(self, rows: Tensor, target: int, threshold: float, window: float) -> Tensor:
        """Blends the most similar pair of nearby rows into one, again and again, down to `target` rows at least."""
        device, rows = rows.device, rows.cpu().clone()
        directions = unit(rows)
        cosines, order = directions @ directions.T, torch.arange(len(rows))
        while (count := len(order)) > max(target, 1) and (reach := min(int(window * (count - 1) + 1e-6), count - 1)):
            others = torch.arange(count)[:, None] + torch.arange(1, reach + 1)
            nearby = cosines[order[:, None], order[others.clamp_max(count - 1)]].where(others < count, -torch.inf)
            if not nearby.max() >= threshold:
                break
            first, offset = divmod(int(nearby.argmax()), reach)
            second = first + offset + 1
            slot = order[first : first + 1]
            rows[slot] = self.blend([rows[slot], rows[order[second]][None]]) * self.config.global_scale
            directions[slot] = unit(rows[slot])
            cosines[slot[0]] = cosines[:, slot[0]] = directions @ directions[slot[0]]
            order = order[(order != order[first]) & (order != order[second])]
            middle = (first + second) // 2
            order = torch.cat([order[:middle], slot, order[middle:]])
        return rows[order].to(device)


def between_boundaries(rows: Tensor, ends: Tensor, threshold: float, search: bool) -> Tensor:
    """The rows strictly between the two that match `ends`: the outermost, or with `search` the best ordered pair."""
    if len(rows) < 2:
        raise ArithmeticError("an embedding with boundary vectors needs at least two rows")
    opening, closing = (unit(ends) @ unit(rows).T).cpu()
    first, last = 0, len(rows) - 1
    if search:
        ordered = torch.ones(len(rows), len(rows), dtype=torch.bool).triu(1)
        first, last = divmod(int((opening[:, None] + closing).where(ordered, -torch.inf).argmax()), len(rows))
    if (worst := float(min(opening[first], closing[last]))) < threshold:
        raise ArithmeticError(f"a boundary vector matches at cosine {worst:.3f}, below the threshold of {threshold}")
    return rows[first + 1 : last]
