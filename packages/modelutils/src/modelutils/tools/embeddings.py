"""Merging and shortening embeddings."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.lora.counterparts import matched
from modelutils.lora.keys import is_lora
from modelutils.maths import cwb, presets
from modelutils.pipeline import Job, Unit, copy
from modelutils.storage import lowbit
from modelutils.storage.header import Spec
from modelutils.storage.source import Ref, Source, Tensors
from modelutils.tools.controls import CustomConfig, Mismatch, Saving, Selecting, Selector, cwb_config, preset_option
from modelutils.tools.options import File, Files, Flag, Number

MAX_VECTORS = 16384  # matching holds a score for every pair


def _vectors(tensor: Tensor) -> Tensor:
    return tensor.float().reshape(-1, tensor.shape[-1])


def _by_key(sources: Sequence[Source]) -> dict[str, list[Ref | None]]:
    if all(len(source.specs) == 1 for source in sources):  # trainers name a lone tensor as they please
        return {next(iter(sources[0].specs)): [Ref(source, next(iter(source.specs))) for source in sources]}
    return {name: [operand.refs[0] if operand else None for operand in row] for name, row in matched(sources).items()}


@dataclass(kw_only=True)
class _Blending(Selecting, Saving):
    categories = ("embeddings",)

    preset: Annotated[str, preset_option(presets.EMBEDDING)] = "default"
    config: CustomConfig = ""
    vectors: Annotated[int, Number("Coalescing stops at this many vectors. 0: no limit.", 0, MAX_VECTORS, True)] = 0
    similarity: Annotated[float, Number("Coalescing joins only vectors with at least this cosine.", -1, 1)] = 0.95
    window: Annotated[float, Number("Coalescing joins only vectors within this share of the length.", 0, 1)] = 0.1
    boundaries: Annotated[
        bool, Flag("The first and last vectors mark the ends of an image, and are not blended.", advanced=True)
    ] = False
    boundary_reference: Annotated[
        Path | None, File("Find this embedding's ends in each input, and cut what lies outside.", advanced=True)
    ] = None
    boundary_similarity: Annotated[
        float, Number("The cosine at which a vector counts as a boundary.", -1, 1, advanced=True)
    ] = 0.95

    def units(self, job: Job, paths: Sequence[Path], coalesce: bool, mismatch: str) -> Iterator[Unit]:
        sources = [job.open(path) for path in paths]
        if any(is_lora(source) or source.is_gguf for source in sources):
            raise ModelUtilsError("these tools are for embeddings; for LoRAs use `modelutils lora merge`")
        marker = job.open(self.boundary_reference) if self.boundary_reference else None
        preset = "balanced_sim_mean" if coalesce and self.preset == "default" else self.preset
        config, selector = cwb_config(presets.EMBEDDING, preset, self.config), Selector(self)
        for name, refs in _by_key([*sources, *filter(None, [marker])]).items():
            ends = refs.pop() if marker else None
            held, verdict = [ref for ref in refs if ref], selector.verdict([name])
            if verdict == "discard" or not held:
                continue
            if verdict == "exclude" or not all(lowbit.is_float(r.spec) and r.spec.shape and r.spec.numel for r in held):
                job.report.note("copied from the first input that has them", name)
                yield copy(held[0], name)
                continue
            absent = len(refs) - len(held) if refs[0] else 0
            if (absent and mismatch == "error") or (marker and not ends):
                raise ModelUtilsError(f"{held[0]} is missing from another input")
            job.report.count("blended", name)
            yield self._unit(job, name, held, ends, config, coalesce, absent if mismatch == "zeros" else 0)
        selector.finish(job.report)

    def _unit(
        self, job: Job, name: str, refs: list[Ref], marker: Ref | None, config: cwb.Config, coalesce: bool, zeros: int
    ) -> Unit:
        reads = [*refs, *filter(None, [marker])]
        *leading, width = refs[0].spec.shape
        for ref in reads:
            if ref.spec.shape[-1:] != (width,):
                raise ModelUtilsError(f"{refs[0]} and {ref} differ in width; they are for different text encoders")
            if ref.spec.numel > MAX_VECTORS * width:
                raise ModelUtilsError(f"{ref} has over {MAX_VECTORS} vectors, too many for an embedding")
        longest = max(ref.spec.numel for ref in refs) // width
        shape = (*[1] * (len(leading) - 1), longest, width)

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            inputs, blender = [_vectors(tensors[ref]) for ref in refs], cwb.Blender(config)
            ends = inputs[0][:0]
            if self.boundaries or marker:
                source = _vectors(tensors[marker or refs[0]])
                ends = torch.cat([source[:1], source[-1:]])
                inputs = [cwb.between_boundaries(rows, ends, self.boundary_similarity, bool(marker)) for rows in inputs]
            rows = blender.embeddings(inputs, zeros) if len(inputs) + zeros > 1 or not coalesce else inputs[0]
            if coalesce:
                rows = blender.coalesce(rows, self.vectors, self.similarity, self.window)
            rows = torch.cat([ends[:1], rows, ends[1:]])
            job.report.measure(name, {**blender.figures(), "vectors before": longest, "vectors after": len(rows)})
            return {name: rows.reshape(*shape[:-2], -1, width) if leading or len(rows) > 1 else rows[0]}

        return Unit(
            name,
            reads,
            {name: Spec(self.model_dtype([lowbit.Weight(ref, ref.spec.shape) for ref in refs]), shape)},
            compute,
        )


@dataclass
class EmbeddingMerge(_Blending):
    """Merge embeddings of any lengths by consensus-weighted blending."""

    command, title = "embedding merge", "Blend Embeddings"

    embeddings: Annotated[Sequence[Path], Files("The embeddings. The result is as long as the longest.")]
    _: KW_ONLY
    coalesce: Annotated[bool, Flag("Afterwards, join neighbouring vectors that are nearly the same.")] = False
    mismatch: Mismatch = "skip"

    def plan(self, job: Job) -> Iterator[Unit]:
        return self.units(job, self.embeddings, self.coalesce or self.vectors > 0, self.mismatch)


@dataclass
class EmbeddingCoalesce(_Blending):
    """Shorten an embedding by joining neighbouring vectors that are nearly the same."""

    command, title = "embedding coalesce", "Coalesce Embedding"

    embedding: Annotated[Path, File("The embedding.")]

    def plan(self, job: Job) -> Iterator[Unit]:
        return self.units(job, [self.embedding], True, "skip")
