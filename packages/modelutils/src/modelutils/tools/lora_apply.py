"""Baking LoRAs into a model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError, some
from modelutils.lora.layout import Layout, Parameter
from modelutils.lora.targets import Member, by_target
from modelutils.maths import quantise
from modelutils.maths.slabs import fit
from modelutils.maths.sparsify import Noise
from modelutils.pipeline import Job, Unit, copy
from modelutils.storage import lowbit
from modelutils.storage.header import Spec
from modelutils.storage.source import Ref, Tensors
from modelutils.tools.controls import Selector
from modelutils.tools.keeping import note_origin
from modelutils.tools.options import File, Files, Flag
from modelutils.tools.stacking import Stacking, open_model
from modelutils.tools.tool import MODELS


@dataclass(frozen=True)
class Patched:
    """A tensor of the base model, and what is done to it, in order."""

    weight: lowbit.Weight
    steps: Sequence[tuple[Parameter, Member, float]]

    @property
    def reads(self) -> list[Ref]:
        return [*self.weight.refs, *(ref for _, member, _ in self.steps for ref in member.patch.parts.values())]

    @property
    def shape(self) -> tuple[int, ...]:
        grown = [m.patch.shape for p, m, _ in self.steps if m.patch.grows and m.whole and p.start is None]
        return tuple(map(max, zip(self.weight.shape, *grown, strict=False)))

    def compute(self, tensors: Tensors) -> Tensor:
        weight = fit(self.weight.decode(tensors), self.shape)
        for parameter, member, strength in self.steps:
            member.apply(parameter.within(weight), tensors, strength)
        return weight


@dataclass
class LoraApply(Stacking):
    """Bake LoRAs into a model, with the result that ComfyUI's LoRA loader would give."""

    command, title, categories = "lora apply", "Apply LoRAs to {}", MODELS

    base: Annotated[Path, File("The model to patch. None of its tensors is ever removed.")]
    loras: Annotated[Sequence[Path], Files("The LoRAs, applied in this order.", ("loras",))]
    _: KW_ONLY
    requantize: Annotated[bool, Flag("Accept an fp8 or int8 base: decode, patch and quantise each layer again.")] = (
        False
    )

    def plan(self, job: Job) -> Iterator[Unit]:
        layout = open_model(job, self.base)
        source, patched = layout.source, self.patched(job, layout)
        if source.is_gguf or any(change.weight.format != "plain" for change in patched.values()):
            raise ModelUtilsError(
                f"{source.name} is GGUF or packed in blocks, which cannot be patched in place; decode it with "
                "`modelutils convert`, apply the LoRAs, and convert the result"
            )
        note_origin(job, source)
        quantised = [key for key in patched if not lowbit.is_float(source.specs[key])]
        if not self.requantize and (quantised := quantised or lowbit.quantised_keys(source, source.specs)):
            raise ModelUtilsError(
                f"{source.name} is quantised ({some(quantised)}), and baking into it costs accuracy; use the "
                "full-precision model, or accept that with --requantize"
            )
        replaced = {ref.key for change in patched.values() for ref in change.weight.refs}
        for key in source.specs:
            if key in patched:
                job.report.count("patched", key)
                yield self._unit(job, key, patched[key])
            elif key not in replaced:
                yield copy(Ref(source, key))

    def patched(self, job: Job, layout: Layout) -> dict[str, Patched]:
        members, strengths = self.stack(job, self.loras, layout)
        selector, decoder = Selector(self), layout.decoder
        chosen = []
        for member in members:
            if selector.verdict([*member.names, *member.keys]) == "process":
                chosen.append(member)
            else:
                job.report.count("excluded", member.patch.name)
        steps = defaultdict(list)
        for group in by_target(chosen).values():
            for member, strength in strengths.weigh(group):
                if member.parameter is None:
                    job.report.note(f"not applied, because {layout.source.name} lacks them", member.patch.name)
                else:
                    member.patch.require_usable()
                    member.require_fit(member.parameter.shape, layout.source.name)
                    steps[member.parameter.key].append((member.parameter, member, strength))
        selector.finish(job.report)
        strengths.rules.finish()
        return {key: Patched(decoder.require(key), todo) for key, todo in steps.items()}

    def _unit(self, job: Job, key: str, change: Patched) -> Unit:
        weight, scale = change.weight, change.weight.parts.get("scale")
        if lowbit.is_float(weight.ref.spec):
            writes = {key: Spec(self.model_dtype([weight]), change.shape)}
            return Unit(key, change.reads, writes, lambda tensors: {key: change.compute(tensors)})
        dtype = next(dtype for dtype, name in lowbit.PLAIN_FORMATS.items() if name == weight.storage)

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            values = lowbit.rotate(change.compute(tensors), weight.rotation)
            steps = torch.ones((), device=values.device)
            if scale:  # keeping the old scale keeps the old grid, on which unchanged values lose nothing
                old = quantise.per_row(tensors[scale].float())
                steps = quantise.scale_for(values, dtype, by_row=old.ndim > 0).maximum(old)
            stored, lost, whole = quantise.encode(values, dtype, steps, Noise(0, key))
            job.report.residual("requantisation error", key, lost, whole)
            return {key: stored, **({scale.key: steps.reshape(scale.spec.shape)} if scale else {})}

        writes = {
            key: Spec(dtype, change.shape),
            **({scale.key: Spec(torch.float32, scale.spec.shape)} if scale else {}),
        }
        return Unit(key, change.reads, writes, compute)
