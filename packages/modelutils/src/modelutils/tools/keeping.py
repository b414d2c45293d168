"""What the tools that write a model share: keeping some tensors as they are, and saying which were decoded."""

from collections.abc import Iterable, Iterator

import torch

from modelutils.lora.counterparts import Operand
from modelutils.pipeline import Job, Unit, copy
from modelutils.storage import lowbit
from modelutils.storage.header import Spec
from modelutils.storage.source import Ref, Source


def note_decoded(job: Job, weights: Iterable[lowbit.Weight]) -> None:
    for weight in weights:
        if weight.storage:
            job.report.note(f"decoded from {weight.storage} in {weight.ref.source.name}", weight.ref.key)


def note_origin(job: Job, source: Source) -> None:
    """Tells how a file made of this source will differ from those that ComfyUI's loaders expect."""
    if source.is_pipeline:
        job.report.note("the result has Diffusers' layer names, so open it with Load Diffusion Model", source.name)
    if source.is_gguf and source.specs.keys() & {"shared.weight", "model.embed_tokens.weight"}:
        job.report.note("the tokenizer is left behind, and ComfyUI needs it for UMT5, Gemma and Mistral", source.name)


def cast(job: Job, weight: lowbit.Weight, name: str, dtype: torch.dtype) -> Unit:
    note_decoded(job, [weight])
    return Unit(name, weight.refs, {name: Spec(dtype, weight.shape)}, lambda tensors: {name: weight.values(tensors)})


class Keeper:
    """Copies tensors byte for byte, each with its scales, and what the file says about the scales that remain."""

    def __init__(self, job: Job, source: Source) -> None:
        self._job, self._source = job, source
        self._names: dict[str, str] = {}
        note_origin(job, source)

    def keep(self, operand: Operand, name: str) -> list[Unit]:
        ((source, key),) = operand.refs
        if key in source.blocks:  # safetensors has no type for them
            return [cast(self._job, weight, name, weight.dtype) for weight in operand.weights]
        if key.endswith(lowbit.LEGACY_MARKER):
            return []
        names = lowbit.renamed(source, key, name)
        self._names |= names if source is self._source else {}
        return [copy(Ref(source, old), new) for old, new in names.items()]

    def companions(self, weight: lowbit.Weight) -> list[Unit]:
        """For a weight that is written anew. Those of a decoded one are spent; those of floats are not ours to drop."""
        source, key = weight.ref
        return [] if weight.storage else [copy(Ref(source, name)) for name in lowbit.companions(source, key)]

    def finish(self) -> Iterator[Unit]:
        self._job.metadata = lowbit.carry_metadata(self._source, self._names)
        for marker in (key for key in self._source.specs if key.endswith(lowbit.LEGACY_MARKER)):
            prefix = marker.removesuffix(lowbit.LEGACY_MARKER)
            if any(key.startswith(prefix) and key.endswith(".scale_weight") for key in self._names):
                yield copy(Ref(self._source, marker))
