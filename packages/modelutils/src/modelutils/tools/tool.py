"""What a tool is: a dataclass of options with a `plan`. Its command and its nodes are made from that declaration."""

import dataclasses
import hashlib
import inspect
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, get_args, get_type_hints

from modelutils import pipeline
from modelutils.errors import ModelUtilsError, some
from modelutils.pipeline import Job, Progress, Unit
from modelutils.report import Report
from modelutils.storage.source import PROVENANCE, files_of, version
from modelutils.storage.writer import Sink, check_destination, destination, replacing
from modelutils.tools.options import File, Option

FilePath = Path | str
MODELS = ("checkpoints", "diffusion_models", "text_encoders")
CATEGORIES = (*MODELS, "loras", "embeddings")
RECIPE = "modelutils.recipe"
_STALE = ("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256", RECIPE)  # they describe the input
_MODEL_SUFFIXES = (".safetensors", ".sft", ".gguf")


class Declared(NamedTuple):
    name: str
    option: Option
    default: Any  # dataclasses.MISSING if it is required
    positional: bool


def declared(tool: type) -> list[Declared]:
    """The options of a tool: its own first, then those it inherits."""
    hints = get_type_hints(tool, include_extras=True)
    fields = {field.name: field for field in dataclasses.fields(tool)}
    names = dict.fromkeys(name for base in tool.__mro__ for name in inspect.get_annotations(base) if name in fields)
    return [Declared(name, get_args(hints[name])[1], fields[name].default, not fields[name].kw_only) for name in names]


def checked(name: str, option: Option, value: Any) -> Any:
    try:
        return option.check(value)
    except ValueError as error:
        raise ModelUtilsError(f"{name} must be {error}, not {value!r}") from None


@dataclass
class Tool:
    command: ClassVar[str]
    title: ClassVar[str]  # of its nodes; {} is the kind of file
    categories: ClassVar[tuple[str, ...]] = CATEGORIES  # it has a node for each
    output_category: ClassVar[str] = ""  # if not the node's own
    analysis: ClassVar[bool] = False  # its result is its report

    def __post_init__(self) -> None:
        for name, option, default, _ in declared(type(self)):
            if (value := getattr(self, name)) is not None or default is not None:
                setattr(self, name, checked(name, option, value))

    @property
    def suffixes(self) -> tuple[str, ...]:
        """What the name of the model that it writes may end in."""
        return ".safetensors", ".sft"

    @property
    def inputs(self) -> list[Path]:
        """Every file that it reads."""
        values = [getattr(self, entry.name) for entry in declared(type(self)) if isinstance(entry.option, File)]
        paths = [path for value in values if value for path in (value if isinstance(value, tuple) else [value])]
        return [file for path in paths for file in dict.fromkeys([*[path] * path.is_file(), *files_of(path)])]

    def recipe(self) -> str:
        """A digest of the options and of the inputs' sizes and dates. While it holds, so does the result."""
        ingredients = [self._provenance_text(), *map(version, self.inputs)]
        return hashlib.sha256(json.dumps(ingredients).encode()).hexdigest()

    def plan(self, job: Job) -> Iterable[Unit]:
        """Opens the inputs through `job`, and raises for all that their headers show to be wrong."""
        raise NotImplementedError

    def run(
        self,
        output: FilePath | None = None,
        *,
        overwrite: bool = False,
        dry_run: bool = False,
        device: str = "cpu",
        progress: Progress = lambda done, total: None,
        recipe: str = "",
    ) -> Report:
        """Does the job. If it fails or is interrupted, whatever was at `output` is still there, whole.

        A `recipe` is recorded in the output's metadata.
        """
        if output is None and not (self.analysis or dry_run):
            raise ModelUtilsError("name the file to write (-o FILE)")
        path = None if output is None else destination(Path(output))
        try:
            with closing(Job()) as job:
                units = pipeline.in_order(self.plan(job))
                size = sum(unit.write_bytes for unit in units)
                if path:
                    self._check_output(path, overwrite, size)
                if not self.analysis:
                    _check_names(units)
                if dry_run:
                    read, count = sum(unit.read_bytes for unit in units), sum(len(unit.writes) for unit in units)
                    writing = f", and would write {count} tensors, up to {size / 1e6:.1f} MB" * bool(count)
                    job.report.headline = f"Dry run: would read {read / 1e6:.1f} MB{writing}."
                    return job.report
                run = partial(pipeline.execute, job, units, device=pipeline.open_device(device), progress=progress)
                if self.analysis or path is None:
                    run(None)
                    job.conclude()
                    if path:
                        _save_document(job.report, path, overwrite)
                        job.report.headline = f"Wrote {output}."
                else:
                    count = self._save_model(job, units, run, path, overwrite, {RECIPE: recipe} if recipe else {})
                    job.report.headline = f"Wrote {output}: {count} tensors, {path.stat().st_size / 1e6:.1f} MB."
                return job.report
        except OSError as error:
            raise ModelUtilsError(f"{error.filename or path}: {error.strerror or error}") from error

    def _check_output(self, path: Path, overwrite: bool, size: int) -> None:
        if path.exists() and any(map(path.samefile, self.inputs)):
            raise ModelUtilsError(f"{path} is one of the inputs; write to another file")
        if self.analysis and path.suffix.lower() in _MODEL_SUFFIXES:
            raise ModelUtilsError(f"cannot write {path}: a report is text: name it .md or .csv")
        if not self.analysis and path.suffix.lower() not in self.suffixes:
            raise ModelUtilsError(f"cannot write {path}: its name must end in {self.suffixes[0]}")
        check_destination(path, overwrite, size)

    def _save_model(
        self,
        job: Job,
        units: list[Unit],
        run: Callable[[Sink], int],
        path: Path,
        overwrite: bool,
        extra: dict[str, str],
    ) -> int:
        inherited = job.sources[0].metadata if job.metadata is None else job.metadata
        metadata = {name: value for name, value in inherited.items() if name not in _STALE}
        metadata |= {PROVENANCE: self._provenance_text(), **extra}
        specs = {name: spec for unit in units for name, spec in unit.writes.items()}
        with replacing(path, overwrite) as temporary, job.container(temporary, metadata, specs) as sink:
            if not (count := run(sink)):
                raise ModelUtilsError("nothing to write: no layer that was chosen differs between the inputs")
        return count

    def _provenance_text(self) -> str:
        return json.dumps({"tool": self.command, **dict(self._provenance())}, default=lambda path: path.name)

    def note_idle(self, job: Job, how: str, names: Iterable[str]) -> None:
        """Tells which of these options were set, in vain. A node keeps their values when its mode is changed."""
        job.report.note(f"options that {how} does not use", *dict(self._provenance()).keys() & set(names))

    def _provenance(self) -> Iterator[tuple[str, Any]]:
        """The options that differ from their defaults. Files appear without their folders, which are private."""
        for name, _, default, _ in declared(type(self)):
            if (value := getattr(self, name)) != default:
                yield name, value


def _check_names(units: list[Unit]) -> None:
    names = Counter(name for unit in units for name in unit.writes)
    if not names:
        raise ModelUtilsError("nothing to write: no layer is left")
    if clashes := [name for name, count in names.items() if count > 1]:
        raise ModelUtilsError(f"two tensors would get one name: {some(clashes)}")


def _save_document(report: Report, path: Path, overwrite: bool) -> None:
    with replacing(path, overwrite) as temporary:
        temporary.write_text(report.csv if path.suffix.lower() == ".csv" else report.markdown(), "utf-8", newline="")
