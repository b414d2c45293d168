"""The one loop that reads, computes and writes. A tool only plans its work units, from headers."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.maths.slabs import underflows
from modelutils.report import Report
from modelutils.storage import streams
from modelutils.storage.header import Spec
from modelutils.storage.source import Ref, Source, Tensors
from modelutils.storage.writer import Sink, Writer

Progress = Callable[[int, int], None]  # (done, total) in bytes; raise from it to cancel
Container = Callable[[Path, Mapping[str, str], Mapping[str, Spec]], AbstractContextManager[Sink]]
CPU = torch.device("cpu")
_THREADS_BESIDE_A_GPU = 4


@dataclass(frozen=True)
class Unit:
    """One indivisible step: the tensors that it reads, and the most that it writes.

    `compute` owns the tensors it is given and may change them. Its results are cast to the dtypes in `writes`.
    Without it, the unit copies `reads` to `writes` byte for byte. With it, all of both must be finite.
    """

    name: str
    reads: Sequence[Ref]
    writes: Mapping[str, Spec]
    compute: Callable[[Tensors], Mapping[str, Tensor]] | None = None
    bytes_only: bool = False  # `compute` does no arithmetic, so any value will do

    @property
    def read_bytes(self) -> int:
        return sum(ref.spec.nbytes for ref in set(self.reads))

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
    container: Container = Writer  # given the file, its metadata and its tensors in order
    conclude: Callable[[], None] = lambda: None  # runs after the last unit

    def open(self, path: Path) -> Source:
        self.sources.append(source := Source(path))
        if len(source.files) > 1:
            self.report.counts[f"files read as {source.name}"].update(map(str, source.files))
        return source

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


@contextmanager
def _few_threads(device: torch.device) -> Iterator[None]:
    """Beside a GPU, PyTorch's threads only copy. Between copies they spin, and take the cores of those that read."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if device == CPU else min(before, _THREADS_BESIDE_A_GPU))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def in_order(units: Iterable[Unit]) -> list[Unit]:
    """Safetensors allows no gaps, so units of odd size go last, where they cannot misalign the others."""
    return sorted(units, key=lambda unit: -min(8, unit.write_bytes & -unit.write_bytes or 8))


@_dropping_frames()
def execute(job: Job, units: Sequence[Unit], sink: Sink | None, device: torch.device, progress: Progress) -> int:
    """Computes the units one at a time, while other threads read and write. Returns how many tensors they wrote.

    `streams` bounds what is in memory, by the size of the largest tensor in fp32.
    """
    specs = [spec for unit in units for spec in (*unit.writes.values(), *(ref.spec for ref in unit.reads))]
    largest = 4 * max((spec.numel for spec in specs), default=0)
    requests = [streams.Request(unit.reads, unit.compute is not None and not unit.bytes_only) for unit in units]
    total = sum(unit.read_bytes + unit.write_bytes for unit in units)
    done = written = 0
    progress(done, total)
    with (
        torch.no_grad(),
        _few_threads(device),
        streams.WriteBehind(sink, largest) as output,
        closing(streams.read_ahead(requests, largest, pin=device.type == "cuda")) as loaded,
    ):
        for unit, tensors in zip(units, loaded, strict=True):
            if unit.read_bytes > largest:
                output.drain()
            results = _results(job, unit, tensors, device)
            written += len(results)
            output.submit(results, finite=unit.compute is not None)
            del results
            done += unit.read_bytes + unit.write_bytes
            progress(done, total)
    return written


def _results(job: Job, unit: Unit, tensors: Tensors, device: torch.device) -> dict[str, Tensor]:
    if unit.compute is None:
        return {name: tensors[ref] for name, ref in zip(unit.writes, unit.reads, strict=True)}
    try:
        if device != CPU and any(tensor.ndim > 1 for tensor in tensors.values()):  # a vector is not worth the trip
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
        stored[name] = tensor.to(dtype).contiguous().cpu()
    return stored
