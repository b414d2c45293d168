"""Merging two or three models."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.lora.counterparts import Operand, matched
from modelutils.lora.keys import is_lora
from modelutils.maths import cwb, presets
from modelutils.maths.modes import ALIGNMENTS, MODES, Settings
from modelutils.maths.sparsify import Noise
from modelutils.pipeline import Job, Unit
from modelutils.storage import lowbit
from modelutils.storage.header import Spec
from modelutils.storage.source import Ref, Source, Tensors
from modelutils.tools.controls import CustomConfig, Mismatch, Ruled, Saving, Seed, Selector, cwb_config, preset_option
from modelutils.tools.keeping import Keeper, note_decoded
from modelutils.tools.lora_merge import LoraMerge
from modelutils.tools.options import Choice, File, Number, Variant, Variants, using
from modelutils.tools.tool import MODELS, Tool

_SHORT_NAMES = {name[0]: name for name in ("alpha", "beta", "gamma", "delta", "epsilon", "zeta")} | {
    "c": "gamma",
    "f": "zeta",
}
_TOKEN_EMBEDDINGS = "cond_stage_model.transformer.text_model.embeddings"
_MODE = Variants(
    "How each tensor is computed.",
    {
        name: Variant(mode.description, mode.coefficients | using(*["c"] * (3 in mode.models), *["seed"] * mode.random))
        for name, mode in MODES.items()
    }
    | {
        "cwb": Variant(
            "Consensus-weighted blending: weights each row by how well it agrees with the other models' rows.",
            using("c", "preset", "config"),
        )
    },
)


def _coefficient(name: str, default: str = "") -> Number:
    """Its help lists what it means in each mode."""
    modes = defaultdict(list)
    for mode, variant in _MODE.variants.items():
        if name in variant.uses:
            modes[variant.uses[name]].append(mode)
    meanings = " ".join(f"In {', '.join(names)}: {meaning}." for meaning, names in modes.items())
    return Number(meanings + default, -10, 10)


@dataclass
class Merge(Ruled, Saving):
    """Merge two or three checkpoints, diffusion models, text encoders or embeddings."""

    command, title, categories = "merge", "Merge {}s", (*MODELS, "embeddings")
    short_names = _SHORT_NAMES

    a: Annotated[Path, File("Model A. The result has its keys and shapes.")]
    b: Annotated[Path, File("Model B.")]
    c: Annotated[Path | None, File("Model C, for the modes that take three.")] = None
    _: KW_ONLY
    mode: Annotated[str, _MODE] = "weighted-sum"
    alpha: Annotated[float, _coefficient("alpha")] = 0.5
    beta: Annotated[float, _coefficient("beta")] = 0.5
    gamma: Annotated[float | None, _coefficient("gamma", " Unset: 0.99 with two models, 0.5 with three.")] = None
    delta: Annotated[float, _coefficient("delta")] = 2.0
    epsilon: Annotated[float, _coefficient("epsilon")] = 0.01
    zeta: Annotated[float, _coefficient("zeta")] = 0.0
    preset: Annotated[str, preset_option(presets.DENSE)] = "default"
    config: CustomConfig = ""
    seed: Seed = 0
    mismatch: Mismatch = "skip"
    shapes: Annotated[
        str,
        Choice(
            "For a tensor shaped unlike A's: stop, keep A's, pad or crop it, or resample it.",
            ("error", "keep", *ALIGNMENTS),
            advanced=True,
        ),
    ] = "error"

    def plan(self, job: Job) -> Iterator[Unit]:
        paths = [path for path in (self.a, self.b, self.c) if path]
        mode = MODES.get(self.mode)
        if mode and len(paths) not in mode.models:
            raise ModelUtilsError(f"{self.mode} takes {mode.models[0]} models, not {len(paths)}")
        if mode and (self.preset != "default" or self.config):
            raise ModelUtilsError("a preset or config has no effect without --mode cwb")
        self.note_idle(job, self.mode, _MODE.idle(self.mode))
        self._note_held(job)
        sources = [job.open(path) for path in paths]
        if any(map(is_lora, sources)):
            yield from self._for_loras(sources).plan(job)
            return
        selector, rules = Selector(self), self.overrides(list(mode.coefficients) if mode else [])
        keeper = Keeper(job, sources[0])
        undecodable: list[Ref] = []
        for name, row in matched(sources).items():
            held = [operand for operand in row if operand]
            verdict = selector.verdict([name, *(ref.key for operand in held for ref in operand.refs)])
            if verdict == "discard":
                job.report.count("discarded", name)
            elif row[0] is None and (mode or verdict == "exclude"):
                job.report.note("left out, because A lacks them", name)
            elif verdict == "exclude":
                job.report.count("excluded", name)
                yield from keeper.keep(held[0], name)
            else:
                undecodable += [ref for operand in held if not operand.decodable for ref in operand.refs]
                yield from rules.settings([name])._units(job, keeper, name, row if row[0] else [*held])
        lowbit.refuse_quantised(undecodable)
        selector.finish(job.report)
        rules.finish()
        yield from keeper.finish()

    def _note_held(self, job: Job) -> None:
        for name in MODES[self.mode].shares if self.mode in MODES else ():
            if not 0 <= (value := getattr(self, name)) <= 1:
                beyond = "; add-difference can go beyond" * (self.mode == "weighted-sum")
                job.report.note(f"held between 0 and 1{beyond}", f"{name} {value:g}")

    def _units(self, job: Job, keeper: Keeper, name: str, row: list[Operand | None]) -> list[Unit]:
        held = [operand for operand in row if operand]
        first, mode = held[0], MODES.get(self.mode)
        shape = first.shape
        if not all(operand.decodable for operand in held):
            if any(lowbit.is_low_bit(each.refs[0].spec) for each in held) and not name.endswith(lowbit.LEGACY_MARKER):
                job.report.note("low-bit, so copied from A unmerged", name)
            return keeper.keep(first, name)
        if mode and mode.keeps_token_embeddings and name.startswith(_TOKEN_EMBEDDINGS):
            return keeper.keep(first, name)
        for other in held:
            if other.shape != shape and self.shapes == "keep":
                job.report.note("kept as in A, because the shapes differ", name)
                return keeper.keep(first, name)
            if other.shape != shape and (self.shapes == "error" or len(other.shape) != len(shape)):
                raise ModelUtilsError(
                    f"{first} has shape {list(shape)} but {other} has {list(other.shape)}; if the models do belong "
                    "together, choose --shapes keep, pad or interpolate"
                )
        if len(held) < len(row) and self.mismatch == "error":
            raise ModelUtilsError(f"{first} is missing from another input")
        if len(row) == 1 or (len(held) < len(row) and self.mismatch == "skip"):
            job.report.note("copied unmerged, because another input lacks them", name)
            return keeper.keep(first, name)
        weights = [weight for operand in held for weight in operand.weights]
        dtype = self.model_dtype(weights)
        config = None if mode else cwb_config(presets.DENSE, self.preset, self.config)
        gamma = self.gamma if self.gamma is not None else 0.99 if len(row) == 2 else 0.5

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            align = ALIGNMENTS.get(self.shapes, ALIGNMENTS["pad"])
            a = first.values(tensors)
            inputs = [a, *(align(other.values(tensors), shape) if other else torch.zeros_like(a) for other in row[1:])]
            if config:
                blender = cwb.Blender(config)
                result = blender.dense(inputs, dtype)
                job.report.measure(name, blender.figures())
                return {name: result}
            settings = Settings(
                self.alpha, self.beta, gamma, self.delta, self.epsilon, self.zeta, Noise(self.seed, name), dtype
            )
            return {name: MODES[self.mode].function(settings, *inputs)}

        self._note_held(job)
        note_decoded(job, weights)
        job.report.count("merged", name)
        reads = [ref for operand in held for ref in operand.reads]
        return [Unit(name, reads, {name: Spec(dtype, shape)}, compute), *keeper.companions(weights[0])]

    def _for_loras(self, sources: Sequence[Source]) -> Tool:
        """Factors cannot be merged entry by entry, but the linear modes and CWB have an equivalent on LoRAs."""
        if not all(map(is_lora, sources)):
            raise ModelUtilsError(
                "these are a model and a LoRA; to bake one into the other use `modelutils lora apply`"
            )
        share = min(max(self.alpha, 0), 1)
        strengths = {"weighted-sum": (1 - share, share), "add-difference": (1, self.alpha, -self.alpha), "cwb": ()}
        if self.mode not in strengths or self.rules or (self.mode == "add-difference" and self.beta == 1):
            raise ModelUtilsError("these are LoRAs; `modelutils lora merge` has the methods and rules for them")
        shared = ("include", "exclude", "discard", "glob", "dtype", "mismatch", "preset", "config")
        return LoraMerge(
            [source.path for source in sources],
            method="cwb" if self.mode == "cwb" else "concatenate",
            strength=strengths[self.mode],
            **{name: getattr(self, name) for name in shared},
        )
