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
from modelutils.lora.counterparts import Counterparts, Operand
from modelutils.lora.layout import Parameter
from modelutils.lora.output import Output
from modelutils.lora.targets import Member
from modelutils.maths.dora import fit_dora
from modelutils.maths.lowrank import factorise
from modelutils.maths.slabs import LowRank, energy, slabwise
from modelutils.maths.sparsify import peak_of
from modelutils.pipeline import Job, Unit, copy
from modelutils.storage import lowbit
from modelutils.storage.header import Spec
from modelutils.storage.source import Ref, Tensors
from modelutils.tools.controls import DTYPES, Mismatch, Ranking, Saving, Selector
from modelutils.tools.keeping import note_decoded
from modelutils.tools.options import File, Flag, Number
from modelutils.tools.stacking import located, open_model, parse_lora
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
    learn: Annotated[
        int, Number("Write a DoRA, fitting its lengths and factors for up to this many rounds.", 0, 500, True, since=2)
    ] = 0
    include_1d: Annotated[bool, Flag("Also keep the changes to biases and norms, whole.")] = False
    min_diff: Annotated[float, Number("Skip layers whose largest change is below this.", 0, 1e6, advanced=True)] = 0.0
    mismatch: Mismatch = "skip"

    def plan(self, job: Job) -> Iterator[Unit]:
        tuned, base = open_model(job, self.tuned), open_model(job, self.base)
        job.metadata, job.widen_tiny = {}, self.dtype == "auto"
        counterparts = Counterparts(tuned, base)
        pairs = [(parameter, counterparts.of_parameter(parameter)) for parameter in tuned.parameters]
        if not any(old for _, old in pairs):
            raise ModelUtilsError(f"{tuned.source.name} and {base.source.name} have no layer in common")
        selector, rules = Selector(self), self.overrides([*self.rank_options(), "min_diff"])
        undecodable = []
        for parameter, old in pairs:
            name, new = parameter.name, Operand.of(tuned, parameter)
            sides = [new, old] if old else [new]
            if not new.decodable and not lowbit.is_low_bit(new.refs[0].spec):
                continue
            if selector.verdict([name, parameter.key]) != "process":
                job.report.count("excluded", name)
            elif len(new.shape) < 2 and not self.include_1d:
                job.report.count("biases and norms left out (--include-1d keeps them)", name)
            elif old is None and self.mismatch == "error":
                raise ModelUtilsError(f"{new} is missing from {base.source.name}")
            elif old is None and self.mismatch == "skip":
                job.report.note(f"left out, because {base.source.name} lacks them", name)
            elif not all(side.decodable for side in sides):
                undecodable += [ref for side in sides if not side.decodable for ref in side.refs]
                job.report.note("left out, because they are low-bit", name)
            elif old and old.shape != new.shape:
                raise ModelUtilsError(
                    f"{new} has shape {list(new.shape)} but {list(old.shape)} in {base.source.name}; exclude it"
                )
            else:
                yield rules.settings([name, parameter.key])._unit(job, parameter, sides)
        lowbit.refuse_quantised(undecodable)
        selector.finish(job.report)
        rules.finish()

    def _unit(self, job: Job, new: Parameter, sides: list[Operand]) -> Unit:
        weights = [weight for side in sides for weight in side.weights]
        note_decoded(job, weights)
        out = Output(new.root, new.shape, self.model_dtype(weights), new.bias)
        truncation = self.truncation(new.shape) if len(new.shape) > 1 else None
        dora = (self.dora or self.learn > 0) and truncation is not None and len(sides) == 2
        if truncation and not dora and self.rank_rule == "fixed" and truncation.cap == min(keys.flat(new.shape)):
            truncation = None  # at full rank the difference itself is exact, and smaller
        writes = out.specs(truncation.cap if truncation else None)
        magnitude = out.key("dora_scale")
        if dora:  # in fp16 its rounding would rival the change itself
            writes[magnitude] = Spec(torch.float32, (new.shape[0], *[1] * (len(new.shape) - 1)))

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            tuned, *bases = (side.values(tensors).reshape(keys.flat(new.shape)) for side in sides)
            base = bases.pop() if bases else torch.zeros_like(tuned)
            tensors.clear()
            change = slabwise(torch.sub, tuned, base, into=None if dora else tuned)
            whole = energy(change)
            if whole == 0 or (self.min_diff and peak_of(torch.positive, change) < self.min_diff):
                job.report.count("unchanged" + " or below --min-diff" * bool(self.min_diff), out.name)
                return {}
            job.report.count("extracted", out.name)
            if truncation is None:
                job.report.residual(_ERROR, out.name, 0.0, whole)
                return out.tensors(change)
            lengths = {}
            if dora:
                del change
                factors, lengths[magnitude], lost = fit_dora(tuned, base, truncation, self.learn)
            else:
                factors, lost, _ = factorise(change, truncation, whole)
            job.report.residual(_ERROR, out.name, lost, whole)
            job.report.measure(out.name, {"rank": len(factors.down)})
            return out.tensors(factors) | {key: value.reshape(writes[key].shape) for key, value in lengths.items()}

        return Unit(out.name, [ref for side in sides for ref in side.reads], writes, compute)


def _open(job: Job, path: Path, base: Path | None = None) -> tuple[keys.Lora, list[Member]]:
    lora = parse_lora(job, job.open(path))
    return lora, located([lora], open_model(job, base) if base else None)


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
        if patch.reads_weight:
            job.report.note("OFT or GLoRA, which have no factors to shorten, so copied", patch.name)
        if patch.low_bit or patch.reads_weight or patch.kind == "set" or len(patch.shape) < 2:
            return output.copied(patch, member.root)
        truncation = self.truncation(patch.shape)
        if patch.kind == "lora":
            truncation = dataclasses.replace(truncation, cap=min(truncation.cap, patch.rank))
        elif truncation.cap * sum(keys.flat(patch.shape)) >= sum(ref.spec.numel for ref in patch.factors):
            job.report.note("already smaller than factors of that rank, so copied", patch.name)
            return output.copied(patch, member.root)
        out = Output(member.root, patch.shape, self.lora_dtype(patch.factors), patch.bias, patch.grows)
        writes = out.specs(truncation.cap)
        magnitudes, has_alpha = {out.key(role): ref for role, ref in patch.magnitudes.items()}, "alpha" in patch.parts
        writes |= {key: ref.spec for key, ref in magnitudes.items()}
        if has_alpha:
            writes[out.key("alpha")] = Spec(torch.float32, ())

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            scale = alpha.scale(patch, tensors) if has_alpha else 1.0
            factors, lost, whole = factorise(alpha.delta(patch, tensors), truncation)
            job.report.residual(_ERROR, out.name, lost, whole)
            job.report.measure(out.name, {"rank": len(factors.down)})
            results = out.tensors(LowRank(factors.up / (scale or 1), factors.down))
            if has_alpha:
                results[out.key("alpha")] = torch.tensor(scale * len(factors.down))
            return results | {key: tensors[ref] for key, ref in magnitudes.items()}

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
        if not any(member.patch.has_alpha for member in members):
            raise ModelUtilsError(f"{lora.source.name} has no alphas, so it is normalised already")
        for member in members:
            patch = member.patch
            if patch.has_alpha or patch.fault or (self.dtype in DTYPES and not patch.low_bit and patch.kind != "oft"):
                patch.require_usable()
                job.report.count("normalised", patch.name)
                yield output.rescaled(patch, member.best_root, self.lora_dtype(patch.factors))
            else:
                yield from output.copied(patch, member.best_root)
        job.report.note("copied, though ComfyUI ignores them", *lora.ignored)
        yield from (copy(Ref(lora.source, key)) for key in lora.ignored)
