"""What a tool did, for the person who ran it."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from modelutils.errors import some


@dataclass
class Report:
    """Everything is kept by layer name, so a layer that is computed again does not count twice."""

    headline: str = ""
    counts: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    notes: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    figures: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    residuals: dict[str, dict[str, tuple[float, float]]] = field(default_factory=lambda: defaultdict(dict))
    document: str = ""  # the analysis tools' result, as text
    csv: str = ""

    def count(self, what: str, name: str) -> None:
        """Records something expected."""
        self.counts[what].add(name)

    def note(self, what: str, *names: str) -> None:
        """Records something that the user may not expect, so the names are shown."""
        if names:
            self.notes[what].update(names)

    def measure(self, name: str, figures: dict[str, float]) -> None:
        for what, value in figures.items():
            self.figures[what][name] = value

    def residual(self, what: str, name: str, lost: float, total: float) -> None:
        """Records a layer's squared error, and the squared norm that it is relative to."""
        self.residuals[what][name] = lost, total

    def error(self, what: str = "remaining error") -> float:
        """The relative Frobenius error over all layers."""
        return _relative(*map(sum, zip((0.0, 0.0), *self.residuals[what].values(), strict=True)))

    def render(self, every_name: bool = False) -> str:
        lines = [f"{what}: {len(names)}" for what, names in self.counts.items()]
        for what, values in self.figures.items():
            low, mean, high = (summary(values.values()) for summary in (min, statistics.fmean, max))
            lines.append(f"{what}: {mean:.4g}" + (f" on average, {low:.4g} to {high:.4g}" if low < high else ""))
        for what, layers in self.residuals.items():
            if layers:
                worst, name = max((_relative(*pair), name) for name, pair in layers.items())
                lines.append(f"{what}: {self.error(what):.2%} overall, {worst:.2%} at worst ({name})")
        for what, names in self.notes.items():
            lines.append(f"note: {what}: {some(sorted(names), len(names) if every_name else 3)}")
        return "\n".join(filter(None, [self.document, self.headline, *(f"  {line}" for line in lines)]))

    def __str__(self) -> str:
        return self.render()


def _relative(lost: float, total: float) -> float:
    return math.sqrt(lost / total) if total else 0.0
