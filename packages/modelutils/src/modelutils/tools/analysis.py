"""The tools that only look: inspect and compare."""

import csv
import io
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.lora import keys
from modelutils.lora.counterparts import Operand, matched
from modelutils.lora.layers import layers
from modelutils.lora.layout import Layout
from modelutils.lora.targets import by_target, locate
from modelutils.maths import metrics
from modelutils.maths.metrics import Figures, Sums
from modelutils.maths.slabs import LowRank, Matrix, dense, fit
from modelutils.pipeline import Job, Unit
from modelutils.report import Table
from modelutils.storage import lowbit
from modelutils.storage.source import Ref, Source, Tensors
from modelutils.tools.controls import Selecting, Selector
from modelutils.tools.embeddings import MAX_VECTORS
from modelutils.tools.lora_apply import LoraApply, Patched
from modelutils.tools.options import File, Flag, Number
from modelutils.tools.stacking import parse_lora
from modelutils.tools.tool import Tool

_METADATA_SHOWN = 200  # characters of a value; trainers store whole tag tables there


class Pair(NamedTuple):
    names: Sequence[str]
    reads: Sequence[Ref]
    load: Callable[[Tensors], Sequence[Matrix]]  # gives the two tensors
    bytes_only: bool = False


def _csv(rows: Sequence[Sequence[object]]) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    text = io.StringIO()
    for row in rows:
        csv.writer(text).writerow(re.sub(r"^(?=\s*[=+\-@])", "'", c) if isinstance(c, str) else c for c in row)
    return text.getvalue()


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass
class Inspect(Tool):
    """Show what a file holds, from its header alone."""

    command, title, analysis = "inspect", "Inspect {}", True

    file: Annotated[Path, File("The file.")]
    _: KW_ONLY
    summary: Annotated[bool, Flag("Leave out the list of tensors, and shorten long metadata.")] = False

    def plan(self, job: Job) -> list[Unit]:
        source = job.open(self.file)
        stored = {key: (_dtype(spec.dtype), spec.shape) for key, spec in source.specs.items()} | source.blocks
        rows = [(key, kind, str(list(shape))) for key, (kind, shape) in stored.items()]
        dtypes = Counter(dtype for _, dtype, _ in rows)
        size = sum(path.stat().st_size for path in source.files)
        lines = [
            f"{source.name}: {self._kind(source)}",
            f"{len(rows)} tensors ({', '.join(f'{count} {dtype}' for dtype, count in dtypes.most_common())}), "
            f"{sum(math.prod(shape) for _, shape in stored.values()):,} values, {size / 1e6:.1f} MB",
            *(
                f"{name} = {value[: _METADATA_SHOWN if self.summary else None]}"
                for name, value in source.metadata.items()
            ),
        ]
        job.report.listing = "\n".join(lines if self.summary else [*lines, "", *map("  ".join, rows)])
        job.report.csv = _csv([("name", "dtype", "shape"), *rows])
        return []

    @staticmethod
    def _kind(source: Source) -> str:
        if keys.is_lora(source):
            patches = keys.parse(source).patches
            kinds = Counter("unusable" if p.fault else "dora" if p.magnitudes else p.kind for p in patches)
            ranks = sorted({patch.rank for patch in patches if patch.kind == "lora" and not patch.fault})
            return f"LoRA with {', '.join(f'{count} {kind}' for kind, count in kinds.items())} layers, ranks {ranks}"
        if len(source.specs) <= 4 and not any("." in key for key in source.specs):
            return "embedding"
        quantised = "quantised " * bool(lowbit.quantised_keys(source, source.specs))
        return f"{quantised}model ({', '.join(sorted(Layout(source, header_only=True).components)) or 'no known part'})"


@dataclass
class Compare(Selecting):
    """Measure how two files differ. Given a model and a LoRA, compare the model with its patched self."""

    command, title, analysis = "compare", "Compare {}s", True

    a: Annotated[Path, File("A model, LoRA or embedding.")]
    b: Annotated[Path, File("Another of its kind, or a LoRA for it.", ("", "loras"))]
    _: KW_ONLY
    top: Annotated[int, Number("How many of the most different tensors to list. A .csv has all.", 0, 1e6, True)] = 20
    cwb: Annotated[bool, Flag("Add the row cosines and match scores that CWB would see.")] = False

    def plan(self, job: Job) -> Iterator[Unit]:
        a, b = job.open(self.a), job.open(self.b)
        if keys.is_lora(a) and not keys.is_lora(b):
            raise ModelUtilsError("to compare a model with a LoRA, name the model first")
        pairs = _lora_pairs if keys.is_lora(a) else _patched_pairs if keys.is_lora(b) else _tensor_pairs
        selector = Selector(self)
        results: dict[str, tuple[Sums, Figures]] = {}
        for names, reads, load, bytes_only in pairs(job, a, b):
            if selector.verdict(names) == "process":
                yield Unit(names[0], reads, {}, partial(self._measure, results, names[0], load), bytes_only)
        selector.finish(job.report)
        job.conclude = lambda: self._write_up(job, results)

    def _measure(
        self, results: dict[str, tuple[Sums, Figures]], name: str, load: Callable, tensors: Tensors
    ) -> dict[str, Tensor]:
        if not (pair := load(tensors)):
            return {}
        a, b = pair
        extras: Figures = {}
        if self.cwb and len(a.shape) > 1 and all(a.shape):
            extras = metrics.row_figures(a, b)
            if isinstance(a, LowRank) and isinstance(b, LowRank):
                extras |= metrics.match_figures([a.down, a.up.T], [b.down, b.up.T])
            elif "." not in name and a.shape[0] <= MAX_VECTORS:  # an embedding
                extras |= metrics.match_figures(*([dense(side).flatten(1).float()] for side in pair))
        results[name] = Sums.of(a, b), extras
        return {}

    def _write_up(self, job: Job, results: Mapping[str, tuple[Sums, Figures]]) -> None:
        blocks: dict[str, Sums] = defaultdict(Sums)
        for name, (sums, _) in sorted(results.items(), key=lambda item: _natural(item[0])):
            blocks[re.sub(r"(?<=[._])(\d+)[._].*", r"\1", name) if re.search(r"[._]\d+[._]", name) else "other"] += sums
        tensors = {name: sums.figures() | extras for name, (sums, extras) in results.items()}
        overall = {"per value": sum(blocks.values(), Sums()).figures(), "per tensor": _means(list(tensors.values()))}
        tables = {"Overall": overall, "Blocks": {name: sums.figures() for name, sums in blocks.items()}}
        ranked = sorted(tensors.items(), key=lambda item: -(item[1]["relative L2"] or 0))
        job.report.title = " and ".join(source.name for source in job.sources[:2])
        job.report.tables = [_table(*each) for each in (tables | {"Most different": dict(ranked[: self.top])}).items()]
        columns = list(overall["per tensor"])
        rows = [
            (scope, name, *("N/A" if figures.get(column) is None else figures[column] for column in columns))
            for scope, table in (tables | {"Tensors": tensors}).items()
            for name, figures in table.items()
        ]
        listed = [(what, name) for what, names in job.report.notes.items() for name in sorted(names)]
        job.report.csv = _csv([("scope", "name", *columns), *rows, *listed])


def _tensor_pairs(job: Job, a: Source, b: Source) -> Iterator[Pair]:
    def identical(first: Ref, second: Ref, tensors: Tensors) -> list[Matrix]:
        ours, theirs = (tensors[ref].cpu().flatten().view(torch.uint8) for ref in (first, second))
        if torch.equal(ours, theirs):
            job.report.count("other tensors, such as integers, that are equal", first.key)
        else:
            job.report.note("other tensors, such as integers, that differ", first.key)
        return []

    def values(operands: Sequence[Operand], tensors: Tensors) -> list[Matrix]:
        return [operand.values(tensors) for operand in operands]

    for name, (first, second) in matched([a, b]).items():
        if not (first and second):
            job.report.note(f"only in {'A' if first else 'B'}", name)
        elif first.shape != second.shape:
            job.report.note("different shapes", name)
        elif first.decodable and second.decodable:
            yield Pair([name], [*first.reads, *second.reads], partial(values, [first, second]))
        else:
            refs = first.refs[0], second.refs[0]
            yield Pair([name], refs, partial(identical, *refs), bytes_only=True)


def _patched_pairs(job: Job, model: Source, lora: Source) -> Iterator[Pair]:
    def load(change: Patched, tensors: Tensors) -> list[Matrix]:
        before = change.weight.decode({ref: tensors[ref].clone() for ref in change.weight.refs})
        return [fit(before, change.shape), change.compute(tensors)]

    for key, change in LoraApply(model.path, [lora.path]).patched(job, Layout(model)).items():
        yield Pair([key], change.reads, partial(load, change))


def _lora_pairs(job: Job, a: Source, b: Source) -> Iterator[Pair]:
    """What counts is the change that each makes, not how it is spelt or factored."""
    for group in by_target(locate([parse_lora(job, a), parse_lora(job, b)])).values():
        if len({member.input for member in group}) == 1:
            job.report.note(f"only in {'AB'[group[0].input]}", *(member.patch.name for member in group))
            continue
        try:
            shared = list(layers([(member, 1.0) for member in group], None))
        except ModelUtilsError:
            job.report.note("not comparable (different shapes, a DoRA or low-bit)", group[0].patch.name)
            continue
        for layer in shared:
            if len(layer.by_input) == 2:
                yield Pair([layer.output(torch.float32).name, *group[0].names], layer.reads, layer.deltas)


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)


def _means(rows: Sequence[Figures]) -> Figures:
    columns = dict.fromkeys(column for row in rows for column in row)
    defined = {column: [value for row in rows if (value := row.get(column)) is not None] for column in columns}
    return {column: statistics.fmean(values) if values else None for column, values in defined.items()}


def _table(title: str, table: Mapping[str, Figures]) -> Table:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    rows = [[name, *("N/A" if row.get(c) is None else f"{row[c]:.5g}" for c in columns)] for name, row in table.items()]
    return Table(title, [["", *columns], *rows])
