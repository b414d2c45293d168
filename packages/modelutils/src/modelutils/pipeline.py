"""The one loop that reads, computes and writes. A tool only plans its work units, from headers."""

import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.maths.slabs import narrow, underflows
from modelutils.report import Report
from modelutils.storage.source import Ref, Source, Spec, Tensors
from modelutils.storage.writer import Writer

Progress = Callable[[int, int], None]  # (done, total) in bytes; raise from it to cancel
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Unit:
    """One indivisible step: the tensors that it reads, and the most that it writes.

    `compute` owns the tensors it is given and may change them. Its results are cast to the dtypes in `writes`.
    Without it, the unit copies `reads` to `writes` byte for byte.
    """

    name: str
    reads: Sequence[Ref]
    writes: Mapping[str, Spec]
    compute: Callable[[Tensors], Mapping[str, Tensor]] | None = None

    @property
    def read_bytes(self) -> int:
        return sum(ref.spec.nbytes for ref in self.reads)

    @property
    def write_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.writes.values())


def copy(ref: Ref, name: str | None = None) -> Unit:
    return Unit(ref.key, [ref], {name or ref.key: ref.spec})


@dataclass
class Job:
    """What one run of a tool shares between its planning and its units."""

    report: Report = field(default_factory=Report)
    sources: list[Source] = field(default_factory=list)
    metadata: dict[str, str] | None = None  # of the output; the first input's unless set
    widen_tiny: bool = False  # write fp32 where fp16 would underflow
    conclude: Callable[[], None] = lambda: None  # runs after the last unit

    def open(self, path: Path) -> Source:
        self.sources.append(Source(path))
        return self.sources[-1]

    def close(self) -> None:
        for source in self.sources:
            source.close()


def open_device(name: str) -> torch.device:
    try:
        if name.startswith("vk"):
            import vk_runtime  # noqa: F401 (registers the device)
        return torch.empty(1, device=name).device
    except ImportError as error:
        raise ModelUtilsError(f"device {name} needs a package that is not installed: {error}") from error
    except (RuntimeError, AssertionError) as error:
        raise ModelUtilsError(f"device {name} is not usable: {error}") from error


@contextmanager
def _dropping_frames() -> Iterator[None]:
    """Whoever keeps the exception must not keep, through its traceback, the tensors of the unit that failed."""
    try:
        yield
    except BaseException as error:
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise


@_dropping_frames()
def execute(job: Job, units: Iterable[Unit], writer: Writer | None, device: torch.device, progress: Progress) -> int:
    """Runs the units and returns how many tensors they wrote.

    In memory at any time are the current unit, the previous one's output, and the next one's input if the two inputs
    together are within `budget`: twice the largest tensor in fp32.
    """
    # The format allows no gaps, so units of odd size go last, where they cannot misalign the others.
    ordered = sorted(units, key=lambda unit: -min(8, unit.write_bytes & -unit.write_bytes or 8))
    specs = [spec for unit in ordered for spec in (*unit.writes.values(), *(ref.spec for ref in unit.reads))]
    budget = 2 * 4 * max((spec.numel for spec in specs), default=0)
    total = sum(unit.read_bytes + unit.write_bytes for unit in ordered)
    done = written = 0
    progress(done, total)
    with torch.no_grad(), closing(_load(ordered, budget, device.type == "cuda")) as loaded:
        for unit, tensors in loaded:
            if writer and unit.read_bytes > budget / 2:
                writer.drain()
            results = _results(job, unit, tensors, device)
            written += len(results)
            if writer and results:
                writer.submit(results)
            results.clear()
            done += unit.read_bytes + unit.write_bytes
            progress(done, total)
    return written


def _load(units: Sequence[Unit], budget: int, pin: bool) -> Generator[tuple[Unit, Tensors], None, None]:
    """Yields each unit with its tensors, which are released on the next step. Reads at most one unit ahead."""
    pending: deque[Future[tuple[Tensors, ExitStack]]] = deque()
    with ThreadPoolExecutor(1, "modelutils-read") as reader:
        try:
            for unit, following in zip(units, [*units[1:], None], strict=False):
                if not pending:
                    pending.append(reader.submit(_read, unit, pin))
                if following and unit.read_bytes + following.read_bytes <= budget:
                    pending.append(reader.submit(_read, following, pin))
                tensors, release = pending[0].result()
                with release:
                    pending.popleft()
                    yield unit, tensors
        finally:
            for future in pending:
                if future.exception() is None:
                    future.result()[1].close()


def _read(unit: Unit, pin: bool) -> tuple[Tensors, ExitStack]:
    wanted: dict[Source, list[str]] = defaultdict(list)
    for source, key in dict.fromkeys(unit.reads):
        wanted[source].append(key)
    tensors: Tensors = {}
    with ExitStack() as release:
        release.callback(tensors.clear)
        for source, keys in wanted.items():
            tensors.update((Ref(source, key), tensor) for key, tensor in source.read(keys, pin=pin).items())
            release.callback(source.release, keys)
        return tensors, release.pop_all()


def _results(job: Job, unit: Unit, tensors: Tensors, device: torch.device) -> dict[str, Tensor]:
    if unit.compute is None:
        return {name: tensors[ref] for name, ref in zip(unit.writes, unit.reads, strict=True)}
    try:
        if device != CPU:
            try:
                return _stored(job, unit, unit.compute({ref: tensor.to(device) for ref, tensor in tensors.items()}))
            except torch.OutOfMemoryError:
                job.report.note("computed on the CPU, for lack of GPU memory", unit.name)
        return _stored(job, unit, unit.compute(tensors))
    except ArithmeticError as error:
        raise ModelUtilsError(f"{unit.name}: {error}") from None


def _stored(job: Job, unit: Unit, results: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stored = {}
    for name, tensor in results.items():
        dtype = unit.writes[name].dtype
        if job.widen_tiny and underflows(tensor, dtype):
            job.report.note("kept in fp32, because the values are too small for fp16", name)
            dtype = torch.float32
        stored[name] = narrow(tensor, dtype).contiguous().cpu()
    return stored
