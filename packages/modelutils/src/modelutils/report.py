"""What a tool did, for the person who ran it."""

import html
import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from modelutils.errors import some


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first names the columns

    def markdown(self) -> str:
        head, *body = ([_escape(cell) for cell in row] for row in self.rows)
        return f"## {self.title}\n\n" + "".join(
            f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *body]
        )


@dataclass
class Report:
    """Everything is kept by layer name, so a layer that is computed again does not count twice."""

    headline: str = ""
    counts: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    notes: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    figures: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    residuals: dict[str, dict[str, tuple[float, float]]] = field(default_factory=lambda: defaultdict(dict))
    title: str = ""  # this and the rest are the analysis tools' results
    tables: list[Table] = field(default_factory=list)
    listing: str = ""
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

    @property
    def document(self) -> str:
        """An analysis as text."""
        title = [f"# {_escape(self.title)}\n"] * bool(self.title)
        return self.listing or "\n".join([*title, *(table.markdown() for table in self.tables)])

    def render(self, every_name: bool = False) -> str:
        lines = [self.document, self.headline, *(f"  {line}" for line in self.summary(every_name))]
        return "\n".join(filter(None, lines))

    def markdown(self) -> str:
        """Names and metadata come from strangers' files, and must stay text."""
        listing = "".join(f"{_escape(line.strip())}  \n" for line in self.listing.splitlines())
        return f"{listing or self.document}\n" + "".join(f"- {_escape(line)}\n" for line in self.summary())

    def summary(self, every_name: bool = False) -> list[str]:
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
        return lines

    def __str__(self) -> str:
        return self.render()


def _relative(lost: float, total: float) -> float:
    return math.sqrt(lost / total) if total else 0.0


def _escape(text: str) -> str:
    """For Markdown. Not every reader of it knows a backslash before an angle bracket, but all know entities."""
    text = re.sub(r"[\\`*|\[\]]|^[#=~+-]", r"\\\g<0>", " ".join(text.splitlines()))
    return html.escape(text, quote=False)
