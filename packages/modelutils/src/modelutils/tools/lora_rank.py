"""The tools that make one LoRA from one source: extraction, resizing and alpha normalisation."""

import dataclasses
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError, some
from modelutils.lora import alpha, keys, output
from modelutils.lora.layout import Parameter
from modelutils.lora.output import Output
from modelutils.lora.targets import Member
from modelutils.maths import deltas
from modelutils.maths.lowrank import factorise
from modelutils.maths.slabs import LowRank, energy, slabwise, total
from modelutils.maths.sparsify import peak_of
from modelutils.pipeline import Job, Unit, copy
from modelutils.storage import lowbit
from modelutils.storage.source import Ref, Spec, Tensors
from modelutils.tools.controls import DTYPES, Mismatch, Ranking, Saving, Selector
from modelutils.tools.options import File, Flag, Number
from modelutils.tools.stacking import located, open_model
from modelutils.tools.tool import MODELS

_ERROR = "remaining error"


@dataclass
class LoraExtract(Ranking, Saving):
    """Extract the difference between a tuned model and its base as a LoRA or DoRA."""

    command, title, categories, output_category = "lora extract", "Extract LoRA from {}", MODELS, "loras"

    tuned: Annotated[Path, File("The fine-tuned model.")]
    base: Annotated[Path, File("The model that it was tuned from.")]
    _: KW_ONLY
    dora: Annotated[bool, Flag("Write a DoRA: each row's length is kept apart from its direction.")] = False
    include_1d: Annotated[bool, Flag("Also keep the changes to biases and norms, whole.")] = False
    min_diff: Annotated[float, Number("Skip layers whose largest change is below this.", 0, 1e6, advanced=True)] = 0.0
    mismatch: Mismatch = "skip"

    def plan(self, job: Job) -> Iterator[Unit]:
        tuned, base = open_model(job, self.tuned), open_model(job, self.base)
        job.metadata, job.widen_tiny = {}, self.dtype == "auto"
        if not tuned.index.keys() & base.index.keys():
            raise ModelUtilsError(f"{tuned.source.name} and {base.source.name} have no layer in common")
        selector, rules = Selector(self), self.overrides([*self.rank_options(), "min_diff"])
        chosen = []
        for new in tuned.parameters:
            ref, old = Ref(tuned.source, new.key), base.index.get(new.target)
            if not (ref.spec.dtype.is_floating_point or lowbit.is_low_bit(ref.spec)) or not ref.spec.numel:
                continue
            if selector.verdict([new.name, new.key]) != "process":
                job.report.count("excluded", new.name)
            elif len(new.shape) < 2 and not self.include_1d:
                job.report.count("biases and norms left out (--include-1d keeps them)", new.name)
            elif old is None and self.mismatch == "error":
                raise ModelUtilsError(f"{ref} is missing from {base.source.name}")
            elif old is None and self.mismatch == "skip":
                job.report.note(f"left out, because {base.source.name} lacks them", new.name)
            elif old and old.shape != new.shape:
                raise ModelUtilsError(
                    f"{ref} has shape {list(new.shape)} but {list(old.shape)} in {base.source.name}; exclude it"
                )
            else:
                sides = [(new, ref), *([(old, Ref(base.source, old.key))] if old else [])]
                chosen += [ref for _, ref in sides]
                if all(lowbit.is_float(ref.spec) for _, ref in sides):
                    yield rules.settings([new.name, new.key])._unit(job, sides)
                else:
                    job.report.note("left out, because they are low-bit", new.name)
        lowbit.refuse_quantised(chosen)
        selector.finish(job.report)
        rules.finish()

    def _unit(self, job: Job, sides: list[tuple[Parameter, Ref]]) -> Unit:
        new, refs = sides[0][0], [ref for _, ref in sides]
        out = Output(new.root, new.shape, self.model_dtype(refs), new.bias)
        truncation = self.truncation(new.shape) if len(new.shape) > 1 else None
        dora = self.dora and truncation is not None and len(sides) == 2
        if truncation and not dora and self.rank_rule == "fixed" and truncation.cap == min(keys.flat(new.shape)):
            truncation = None  # at full rank the difference itself is exact, and smaller
        writes = out.specs(truncation.cap if truncation else None)
        magnitude = out.key("dora_scale")
        if dora:  # in fp16 its rounding would rival the change itself
            writes[magnitude] = Spec(torch.float32, (new.shape[0], *[1] * (len(new.shape) - 1)))

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            tuned, *bases = (side.within(tensors.pop(ref)).reshape(keys.flat(new.shape)) for side, ref in sides)
            base = bases.pop() if bases else torch.zeros_like(tuned)
            change = slabwise(torch.sub, tuned, base)
            whole = energy(change)
            if whole == 0 or (self.min_diff and peak_of(torch.positive, change) < self.min_diff):
                job.report.count("unchanged" + " or below --min-diff" * bool(self.min_diff), out.name)
                return {}
            job.report.count("extracted", out.name)
            if truncation is None:
                job.report.residual(_ERROR, out.name, 0.0, whole)
                return out.tensors(change)
            if dora:
                lengths, stretch = deltas.dora_lengths(tuned, base)
                change = slabwise(lambda tuned, base, stretch: tuned / stretch - base, tuned, base, stretch)
            factors, lost, _ = factorise(change, truncation)
            if dora:
                lost = total(
                    lambda exact, kept, stretch: ((exact - kept) * stretch).square_(), change, factors, stretch
                )
            job.report.residual(_ERROR, out.name, lost, whole)
            job.report.measure(out.name, {"rank": len(factors.down)})
            return out.tensors(factors) | ({magnitude: lengths.reshape(writes[magnitude].shape)} if dora else {})

        return Unit(out.name, refs, writes, compute)


def _open(job: Job, path: Path, base: Path | None = None) -> tuple[keys.Lora, list[Member]]:
    lora = keys.parse(job.open(path))
    return lora, located(job, [lora], open_model(job, base) if base else None)


@dataclass
class LoraResize(Ranking, Saving):
    """Lower the rank of a LoRA, keeping as much of it as that rank can."""

    command, title, categories = "lora resize", "Resize LoRA", ("loras",)

    lora: Annotated[Path, File("The LoRA. No layer's rank grows.")]

    def plan(self, job: Job) -> Iterator[Unit]:
        lora, members = _open(job, self.lora)
        job.metadata, job.widen_tiny = output.without_ranks(lora.source.metadata), self.dtype == "auto"
        selector, rules = Selector(self), self.overrides(self.rank_options())
        for member in members:
            patch, verdict = member.patch, selector.verdict([*member.names, *member.keys])
            if verdict == "discard":
                job.report.count("discarded", patch.name)
            elif verdict == "exclude":
                job.report.count("excluded", patch.name)
                yield from output.copied(patch, member.root)
            else:
                yield from rules.settings(member.names)._units(job, member)
        kept = [key for key in lora.ignored if selector.verdict([key]) != "discard"]
        job.report.note("copied, though ComfyUI ignores them", *kept)
        yield from (copy(Ref(lora.source, key)) for key in kept)
        selector.finish(job.report)
        rules.finish()

    def _units(self, job: Job, member: Member) -> list[Unit]:
        patch = member.patch
        if patch.fault:
            patch.require_usable()
        if patch.low_bit:
            job.report.note("low-bit, so copied as they are", patch.name)
        if patch.low_bit or patch.kind == "set" or len(patch.shape) < 2:
            return output.copied(patch, member.root)
        truncation = self.truncation(patch.shape)
        if patch.kind == "lora":
            truncation = dataclasses.replace(truncation, cap=min(truncation.cap, patch.rank))
        elif truncation.cap * sum(keys.flat(patch.shape)) >= sum(ref.spec.numel for ref in patch.factors):
            job.report.note("already smaller than factors of that rank, so copied", patch.name)
            return output.copied(patch, member.root)
        out = Output(member.root, patch.shape, self.lora_dtype(patch.factors), patch.bias, patch.grows)
        writes = out.specs(truncation.cap)
        magnitude, has_alpha = patch.parts.get("dora_scale"), "alpha" in patch.parts
        if magnitude:
            writes[out.key("dora_scale")] = magnitude.spec
        if has_alpha:
            writes[out.key("alpha")] = Spec(torch.float32, ())

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            scale = alpha.scale(patch, tensors)
            factors, lost, whole = factorise(alpha.delta(patch, tensors), truncation)
            job.report.residual(_ERROR, out.name, lost, whole)
            job.report.measure(out.name, {"rank": len(factors.down)})
            results = out.tensors(LowRank(factors.up / (scale or 1), factors.down))
            if has_alpha:
                results[out.key("alpha")] = torch.tensor(scale * len(factors.down))
            return results | ({out.key("dora_scale"): tensors[magnitude]} if magnitude else {})

        job.report.count("resized", out.name)
        return [Unit(out.name, list(patch.parts.values()), writes, compute)]


@dataclass
class LoraNormalize(Saving):
    """Fold each layer's alpha into its factors, for programs that ignore alpha."""

    command, title, categories = "lora normalize", "Normalize LoRA Alpha", ("loras",)

    lora: Annotated[Path, File("The LoRA.")]
    _: KW_ONLY
    base: Annotated[Path | None, File("Rename the layers after those of this model.", MODELS)] = None

    def plan(self, job: Job) -> Iterator[Unit]:
        lora, members = _open(job, self.lora, self.base)
        job.metadata = output.without_ranks(lora.source.metadata) | {"alpha_normalized": "true"}
        job.widen_tiny = self.dtype == "auto"
        if orphans := [key for key in lora.ignored if key.endswith(".alpha")]:
            raise ModelUtilsError(f"{lora.source.name} has alphas that belong to no factors: {some(orphans)}")
        if not any("alpha" in member.patch.parts for member in members):
            raise ModelUtilsError(f"{lora.source.name} has no alphas, so it is normalised already")
        for member in members:
            patch = member.patch
            if "alpha" in patch.parts or patch.fault or (self.dtype in DTYPES and not patch.low_bit):
                patch.require_usable()
                job.report.count("normalised", patch.name)
                yield output.rescaled(patch, member.best_root, self.lora_dtype(patch.factors))
            else:
                yield from output.copied(patch, member.best_root)
        job.report.note("copied, though ComfyUI ignores them", *lora.ignored)
        yield from (copy(Ref(lora.source, key)) for key in lora.ignored)
