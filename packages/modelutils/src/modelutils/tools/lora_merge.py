"""Merging LoRAs into one."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.lora import output
from modelutils.lora.keys import flat
from modelutils.lora.layers import Layer, layers
from modelutils.lora.targets import Member, by_target
from modelutils.maths import cwb, deltas, presets, sparsify
from modelutils.maths.lowrank import Truncation, factorise
from modelutils.maths.slabs import LowRank, Matrix
from modelutils.pipeline import Job, Unit
from modelutils.storage import lowbit
from modelutils.storage.source import Tensors
from modelutils.tools.controls import MAX_RANK, CustomConfig, Mismatch, Seed, Selector, cwb_config, preset_option
from modelutils.tools.options import File, Files, Number, Variant, Variants, using
from modelutils.tools.stacking import Stacking, open_model
from modelutils.tools.tool import MODELS

_LINEAR = ("concatenate", "weighted-sum")
_DENSE = " The result is as large as the layers that it patches, unless a rank is set."
_CWB = using("preset", "config")
_METHOD = Variants(
    "How the changes to one layer are combined.",
    {
        "concatenate": Variant("Exactly what loading them all would do. The ranks add up."),
        "weighted-sum": Variant("The same sum, with what the LoRAs share stored only once."),
        "dare": Variant(f"Sums a random part of each change, scaled up.{_DENSE}", using("drop_rate", "seed")),
        "ties": Variant(f"Cuts the smallest changes, and averages those that agree in sign.{_DENSE}", using("trim")),
        "dare-ties": Variant(
            f"Drops changes at random, then goes on as ties.{_DENSE}", using("drop_rate", "trim", "seed")
        ),
        "enhanced-dare-ties": Variant(
            f"Drops small changes more often than large ones, then goes on as ties.{_DENSE}",
            using("trim", "mask_power", "min_keep", "mask_smooth", "seed"),
        ),
        "cwb": Variant("Pairs up like components and blends each pair. The rank is the largest input's.", _CWB),
        "delta-cwb": Variant(f"Weights each row of the changes by how well it agrees with the others.{_DENSE}", _CWB),
        "lodestone": Variant(f"Sums or averages the changes, evening out their strengths.{_DENSE}", using("lodestone")),
    },
)
_LODESTONE = Variants(
    "Lodestone: what is brought to the median strength.",
    {
        "slotnorm-normmatch": Variant("Brings each LoRA, and then their sum, to the median strength."),
        "sum": Variant("The plain sum."),
        "mean": Variant("The plain mean."),
        "slotnorm": Variant("The mean, after each LoRA is brought to the median strength."),
        "normmatch": Variant("The sum, brought to the median strength."),
    },
)
_NEGLIGIBLE = 1e5  # a singular value this many times below the first is rounding error


@dataclass
class LoraMerge(Stacking):
    """Merge LoRAs into one. By default the result is exactly that of loading them all."""

    command, title, categories = "lora merge", "Merge LoRAs", ("loras",)

    loras: Annotated[Sequence[Path], Files("The LoRAs, in any mixture of formats.")]
    _: KW_ONLY
    method: Annotated[str, _METHOD] = "concatenate"
    rank: Annotated[int, Number("Compress the result to this rank. 0: do not.", 0, MAX_RANK, True)] = 0
    base: Annotated[
        Path | None, File("The model that they are for. Needed to merge a DoRA, OFT or GLoRA.", MODELS, advanced=True)
    ] = None
    preset: Annotated[str, preset_option(presets.LORA, presets.DENSE)] = "default"
    config: CustomConfig = ""
    lodestone: Annotated[str, _LODESTONE] = "slotnorm-normmatch"
    drop_rate: Annotated[float, Number("DARE: the share of entries dropped at random.", 0, 1)] = 0.1
    trim: Annotated[float, Number("TIES: the share of smallest entries dropped.", 0, 1)] = 0.2
    mask_power: Annotated[float, Number("Enhanced: how much large entries are favoured.", 0, 10)] = 2.0
    min_keep: Annotated[float, Number("Enhanced: the least chance of being kept.", 0, 1)] = 0.01
    mask_smooth: Annotated[float, Number("Enhanced: 0 masks at random, 1 scales instead.", 0, 1)] = 0.0
    seed: Seed = 42
    mismatch: Mismatch = "skip"

    def plan(self, job: Job) -> Iterator[Unit]:
        if "cwb" not in self.method and (self.preset != "default" or self.config):
            raise ModelUtilsError("a preset or config has no effect without --method cwb or delta-cwb")
        self.note_idle(job, self.method, _METHOD.idle(self.method))
        layout = open_model(job, self.base) if self.base else None
        members, strengths = self.stack(job, self.loras, layout)
        job.metadata = output.without_ranks(job.sources[-len(self.loras)].metadata) | {"alpha_normalized": "true"}
        job.widen_tiny = self.dtype == "auto"
        selector, decoder = Selector(self), layout.decoder if layout else None
        kept = []
        for member in members:
            if selector.verdict([*member.names, *member.keys]) == "discard":
                job.report.count("discarded", member.patch.name)
            else:
                kept.append(member)
        for group in by_target(kept).values():
            if layout and group[0].parameter is None:
                job.report.note(f"merged, though {layout.source.name} lacks them", group[0].patch.name)
            excluded = selector.verdict([name for m in group for name in (*m.names, *m.keys)]) == "exclude"
            weighted = strengths.weigh([member for member in group if member.input == group[0].input or not excluded])
            absent = 0 if excluded else len(self.loras) - len({member.input for member in group})
            if absent and self.mismatch == "error":
                raise ModelUtilsError(f"{group[0].patch.name} in {group[0].patch.source.name} is not in every input")
            if weighted:
                method = "concatenate" if excluded else self.method
                yield from self._units(job, weighted, method, decoder, absent if self.mismatch == "zeros" else 0)
            else:
                job.report.count("left out at strength 0", group[0].patch.name)
        selector.finish(job.report)
        strengths.rules.finish()

    def _units(
        self, job: Job, group: list[tuple[Member, float]], method: str, decoder: lowbit.Decoder | None, zeros: int
    ) -> Iterator[Unit]:
        (first, strength), patch = group[0], group[0][0].patch
        if len(group) == 1 and not patch.fault and not patch.magnitudes:
            if patch.low_bit and not patch.has_alpha and strength == 1:
                job.report.note("low-bit, so copied as they are", patch.name)
                yield from output.copied(patch, first.best_root)
                return
            if patch.kind == "set" or (patch.kind in ("loha", "lokr") and method in _LINEAR and not self.rank):
                patch.require_usable()
                job.report.count("layers", first.best_root)
                yield output.rescaled(patch, first.best_root, self.lora_dtype(patch.factors), strength)
                return
        for layer in layers(group, decoder):
            yield self._unit(job, layer, method, zeros)

    def _unit(self, job: Job, layer: Layer, method: str, zeros: int) -> Unit:
        out = layer.output(self.lora_dtype(ref for member, _ in layer.members for ref in member.patch.factors))
        full = min(flat(out.shape))
        config = None
        if "cwb" in method:
            config = cwb_config(presets.LORA if method == "cwb" else presets.DENSE, self.preset, self.config)
        rank = truncation = None
        if layer.ranks and method in (*_LINEAR, "cwb"):
            rank = max(layer.ranks) if method == "cwb" else sum(layer.ranks)
        if len(out.shape) > 1 and self.rank and (rank is None or rank > self.rank):
            truncation = Truncation(rank := min(self.rank, full))
        elif rank and method == "weighted-sum":
            truncation = Truncation(rank := min(rank, full), "ratio", _NEGLIGIBLE)
        elif rank is None and out.grows:  # only factors can carry `reshape_weight`
            truncation = Truncation(rank := full)

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            if method in _LINEAR:
                delta = layer.stacked(tensors)
            else:
                delta = self._combine(job, out.name, layer.deltas(tensors), config, zeros)
            if truncation:
                delta, lost, whole = factorise(delta, truncation)
                job.report.residual("remaining error", out.name, lost, whole)
            return out.tensors(delta)

        job.report.count("layers" if rank or len(out.shape) < 2 else "dense layers (--rank compresses them)", out.name)
        return Unit(out.name, layer.reads, out.specs(rank), compute)

    def _combine(self, job: Job, name: str, inputs: list[Matrix], config: cwb.Config | None, zeros: int) -> Matrix:
        pairs = [delta for delta in inputs if isinstance(delta, LowRank)]
        padded = [*inputs, *[torch.zeros((), device=inputs[0].device).expand(inputs[0].shape)] * zeros]
        if config:
            blender = cwb.Blender(config)
            in_factors = self.method == "cwb" and len(pairs) == len(inputs)
            result = blender.factors(pairs, zeros) if in_factors else blender.dense(padded)
            job.report.measure(name, blender.figures())
            return result
        if self.method == "lodestone":
            return deltas.lodestone(padded, self.lodestone)
        thinnings = [self._thinning(f"{name}#{number}", delta) for number, delta in enumerate(inputs)]
        return deltas.dare(inputs, thinnings) if self.method == "dare" else deltas.ties(inputs, thinnings, self.trim)

    def _thinning(self, name: str, delta: Matrix) -> deltas.Thinning:
        thin: Callable[..., Tensor] = functools.partial(sparsify.drop, rate=self.drop_rate * ("dare" in self.method))
        if "enhanced" in self.method:
            peak = sparsify.peak_of(torch.positive, delta)
            thin = functools.partial(
                sparsify.soft_drop, peak=peak, power=self.mask_power, floor=self.min_keep, smoothness=self.mask_smooth
            )
        return lambda: functools.partial(thin, noise=sparsify.Noise(self.seed, name))
