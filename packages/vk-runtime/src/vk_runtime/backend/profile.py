"""Where the GPU's time goes, kernel by kernel."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ..driver.launch import Step
from . import devices


class Row(NamedTuple):
    label: str
    kind: str
    launches: int
    seconds: float


@dataclass
class Profile:
    rows: list[Row] = field(default_factory=list)
    """The slowest first. Filled when the block ends."""
    steps: dict[Step, float] = field(default_factory=dict)
    """The seconds of each step, in the order of their first launches."""

    def table(self, most: int = 40) -> str:
        total = sum(row.seconds for row in self.rows)
        kinds: defaultdict[str, float] = defaultdict(float)
        for row in self.rows:
            kinds[row.kind] += row.seconds
        lines = [
            f"{total * 1e3:.2f} ms on the GPU in {sum(row.launches for row in self.rows)} launches: "
            + ", ".join(f"{kind} {seconds * 1e3:.2f}" for kind, seconds in kinds.items()),
            f"{'ms':>9} {'launches':>8} {'µs each':>9}  kernel (+ where more is fused into it)",
        ]
        for label, _, launches, seconds in self.rows[:most]:
            lines.append(f"{seconds * 1e3:9.2f} {launches:8} {seconds / launches * 1e6:9.1f}  {label}")
        return "\n".join(lines)


@contextmanager
def profile(device: devices.DeviceLike = None) -> Iterator[Profile]:
    """Times each launch by the GPU's timestamps. Launches do not overlap meanwhile, so the total runs a little high."""
    opened = devices.gpu(device).device
    result = Profile()
    opened.synchronize()
    timings = opened.commands.timings = []
    try:
        yield result
        opened.synchronize()
    finally:
        opened.commands.timings = None
    grouped = defaultdict(list)
    for step, seconds in timings:
        grouped[step.label, step.kind].append(seconds)
        result.steps[step] = result.steps.get(step, 0.0) + seconds
    rows = [Row(label, kind, len(times), sum(times)) for (label, kind), times in grouped.items()]
    result.rows = sorted(rows, key=lambda row: -row.seconds)
