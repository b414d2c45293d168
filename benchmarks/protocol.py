"""How the benchmark talks to the process that times one side.

The process starts early, so that all sides import at once, creates a file to say that it is ready, and waits for its
job on stdin. It appends a line of JSON to the job's `records` after each workload, so a crash loses no finished one.
"""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.workloads import Workload

READY = "BENCHMARK_READY"  # the variable that names the file
WARM_SECONDS = 1.0  # of work before anything is timed, as an idle GPU lowers its clocks


@dataclass
class Record:
    """One workload on one side. Times are in milliseconds."""

    workload: str
    error: str | None = None
    times: list[float] = field(default_factory=list)
    first: float | None = None
    resizing: float | None = None  # what the first step at new sizes takes beyond a later one
    load: float | None = None
    weight_bytes: int | None = None
    offloaded_bytes: int = 0  # of the weights, those that stay on the host and cross for every step
    transfer: float | None = None  # the time to upload those with nothing else to do
    peak_vram: int | None = None
    device: str | None = None
    dtype: str | None = None
    calls: dict[str, Any] | None = None
    profile: list[Any] | None = None
    output: str | None = None  # the file that holds the result
    difference: float | None = None  # from the reference's result, as a share of its RMS


@dataclass(frozen=True)
class Job:
    side: str
    folder: str
    records: str
    profile: bool
    resize: bool
    workloads: list[Workload]


def warm_up(run: Callable[[int], object]) -> None:
    """Keeps the GPU busy for WARM_SECONDS or more. `run` takes a number of steps."""
    until, steps = time.monotonic() + WARM_SECONDS, 1
    while time.monotonic() < until:
        run(steps)
        steps += 1


def work(time_one: Callable[[Workload, Job], Record]) -> None:
    Path(os.environ[READY]).touch()
    fields = json.loads(sys.stdin.readline())
    job = Job(**fields | {"workloads": [Workload(**workload) for workload in fields["workloads"]]})
    for workload in job.workloads:
        try:
            record = time_one(workload, job)
        except Exception as error:
            traceback.print_exc()
            record = Record(workload.label, error=f"{type(error).__name__}: {error}")
        with Path(job.records).open("a") as file:
            print(json.dumps(asdict(record)), file=file)
