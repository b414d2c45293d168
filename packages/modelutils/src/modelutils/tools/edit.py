"""The tools that copy a file's tensors unchanged: rename and prune."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from modelutils.errors import ModelUtilsError, some
from modelutils.lora import keys
from modelutils.patterns import Expression, Patterns
from modelutils.pipeline import Job, Unit, copy
from modelutils.storage import lowbit
from modelutils.storage.source import Ref, Source
from modelutils.tools.keeping import note_origin
from modelutils.tools.options import File, Flag, Lines
from modelutils.tools.tool import Tool


def _copies(job: Job, source: Source, names: Mapping[str, str]) -> Iterator[Unit]:
    if source.blocks:
        raise ModelUtilsError(f"{source.name} is GGUF, whose bytes safetensors cannot hold; use `modelutils convert`")
    note_origin(job, source)
    job.metadata = lowbit.carry_metadata(source, names)
    return (copy(Ref(source, key), name) for key, name in names.items())


def _layers(source: Source) -> dict[str, list[str]]:
    """The keys that stand or fall together: a LoRA layer's, or a weight's with its scales."""
    if not keys.is_lora(source):
        return lowbit.bundles(source)
    layers = defaultdict(list)
    for key in source.specs:
        layers[keys.split_key(key)[0]].append(key)
    return layers


@dataclass
class Rename(Tool):
    """Rename tensors, copying them byte for byte."""

    command, title = "rename", "Rename {} Keys"

    file: Annotated[Path, File("The file.")]
    _: KW_ONLY
    old: Annotated[Sequence[str], Lines("Names to change. A quantised weight takes its scales along.")] = ()
    new: Annotated[Sequence[str], Lines("What each becomes, in the same order.")] = ()
    regex: Annotated[bool, Flag("The old names are regular expressions, replaced within every name.")] = False

    def plan(self, job: Job) -> Iterator[Unit]:
        new = self.new or [""] * (self.regex and len(self.old))
        if not self.old or len(self.old) != len(new) or len(set(self.old)) < len(self.old):
            raise ModelUtilsError(f"give each old name once, with its new one: {len(self.old)} old, {len(new)} new")
        source = job.open(self.file)
        pairs, bundles = dict(zip(self.old, new, strict=True)), lowbit.bundles(source)
        if self.regex:
            pairs = self._substituted(list(bundles), pairs)
        if missing := [key for key in pairs if key not in source.specs]:
            raise ModelUtilsError(f"{source.name} has no tensor named {some(missing)}")
        names = {key: key for key in source.specs}
        for key, name in pairs.items():
            names |= lowbit.renamed(source, key, name)
            job.report.count("renamed", key)
        return _copies(job, source, names | pairs)

    @staticmethod
    def _substituted(keys: Sequence[str], replacements: Mapping[str, str]) -> dict[str, str]:
        names = list(keys)
        for old, new in replacements.items():
            expression = Expression(old, old)
            if not any(map(expression.finds, names)):
                raise ModelUtilsError(f"no tensor's name matches {old}")
            names = [expression.replace(new, name) for name in names]
        return {key: name for key, name in zip(keys, names, strict=True) if key != name}


@dataclass
class Prune(Tool):
    """Remove tensors, copying the others byte for byte. LoRA layers and quantised weights go whole."""

    command, title = "prune", "Prune {} Keys"

    file: Annotated[Path, File("The file.")]
    _: KW_ONLY
    discard: Annotated[Sequence[str], Lines("Remove what matches a pattern.")] = ()
    include: Annotated[Sequence[str], Lines("Remove all that matches none of these patterns.", narrows=True)] = ()
    glob: Annotated[bool, Flag("Patterns use * and ? instead of being regular expressions.")] = False

    def plan(self, job: Job) -> Iterator[Unit]:
        source = job.open(self.file)
        discard, include = Patterns(self.discard, self.glob), Patterns(self.include, self.glob)
        kept = []
        for layer in _layers(source).values():
            if discard.find(layer) | (bool(include) and not include.find(layer)):
                job.report.counts["removed"].update(layer)
            else:
                kept += layer
        if len(kept) == len(source.specs):
            raise ModelUtilsError(f"nothing in {source.name} would be removed; give a --discard pattern that matches")
        job.report.note("patterns that match nothing", *discard.unused(), *include.unused())
        return _copies(job, source, {key: key for key in kept})
