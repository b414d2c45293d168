"""Merging two or three models."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.lora.keys import is_lora
from modelutils.maths import cwb, presets
from modelutils.maths.modes import ALIGNMENTS, MODES, Settings
from modelutils.maths.sparsify import noise
from modelutils.pipeline import Job, Unit, copy
from modelutils.storage import lowbit
from modelutils.storage.source import Ref, Source, Spec, Tensors
from modelutils.tools.controls import CustomConfig, Mismatch, Ruled, Saving, Seed, Selector, cwb_config, preset_option
from modelutils.tools.lora_merge import LoraMerge
from modelutils.tools.options import Choice, File, Number
from modelutils.tools.tool import MODELS, Tool

_SHORT_NAMES = {name[0]: name for name in ("alpha", "beta", "gamma", "delta", "epsilon", "zeta")} | {
    "c": "gamma",
    "f": "zeta",
}
_TOKEN_EMBEDDINGS = "cond_stage_model.transformer.text_model.embeddings"
_WRAPPERS = ("model.diffusion_model.", "diffusion_model.")


def _coefficient(help: str = "A coefficient; its meaning depends on the mode.", advanced: bool = True) -> Number:
    return Number(help, -10, 10, advanced=advanced)


def matched_keys(sources: Sequence[Source]) -> dict[str, list[Ref | None]]:
    """Each tensor under the first file's name for it, with every file's copy. Wrapper prefixes do not count."""
    wrappers = [next((w for w in _WRAPPERS if any(key.startswith(w) for key in s.specs)), "") for s in sources]
    matched: dict[str, list[Ref | None]] = {}
    for index, (source, wrapper) in enumerate(zip(sources, wrappers, strict=True)):
        for key in lowbit.bundles(source):
            name = key
            if key not in sources[0].specs and key.startswith(wrapper):
                name = wrappers[0] + key.removeprefix(wrapper)
            matched.setdefault(name, [None] * len(sources))[index] = Ref(source, key)
    return matched


def require_overlap(sources: Sequence[Source], matched: dict[str, list[Ref | None]]) -> None:
    for index, source in enumerate(sources):
        if not any(refs[0] and refs[index] for refs in matched.values()):
            raise ModelUtilsError(f"{sources[0].name} and {source.name} have no tensor name in common")


@dataclass
class Merge(Ruled, Saving):
    """Merge two or three checkpoints, diffusion models, text encoders or embeddings."""

    command, title, categories = "merge", "Merge {}s", (*MODELS, "embeddings")
    short_names = _SHORT_NAMES

    a: Annotated[Path, File("Model A. The result has its keys and shapes.")]
    b: Annotated[Path, File("Model B.")]
    c: Annotated[Path | None, File("Model C, for the modes that take three.")] = None
    _: KW_ONLY
    mode: Annotated[str, Choice("How each tensor is computed.", (*MODES, "cwb"))] = "weighted-sum"
    alpha: Annotated[float, _coefficient("The main coefficient: B's share in a weighted sum.", False)] = 0.5
    beta: Annotated[float, _coefficient()] = 0.5
    gamma: Annotated[float | None, _coefficient("A coefficient. Unset: 0.99 with two models, 0.5 with three.")] = None
    delta: Annotated[float, _coefficient()] = 2.0
    epsilon: Annotated[float, _coefficient()] = 0.01
    zeta: Annotated[float, _coefficient()] = 0.0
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
        coefficients = mode.coefficients.split() if mode else []
        self.note_idle(job, self.mode, set(_SHORT_NAMES.values()) - set(coefficients))
        if self.mode == "weighted-sum" and not 0 <= self.alpha <= 1:
            job.report.note("held between 0 and 1; add-difference can go beyond", "alpha")
        sources = [job.open(path) for path in paths]
        if any(map(is_lora, sources)):
            yield from self._for_loras(sources).plan(job)
            return
        matched = matched_keys(sources)
        require_overlap(sources, matched)
        selector, rules = Selector(self), self.overrides(coefficients)
        chosen: list[Ref] = []
        for name, refs in matched.items():
            held = [ref for ref in refs if ref]
            verdict = selector.verdict([name, *(ref.key for ref in held)])
            if verdict == "discard":
                job.report.count("discarded", name)
            elif refs[0] is None and (mode or verdict == "exclude"):
                job.report.note("left out, because A lacks them", name)
            elif verdict == "exclude":
                job.report.count("excluded", name)
                yield from _kept(held[0], name)
            else:
                chosen += held
                yield from rules.settings([name])._units(job, name, refs if refs[0] else [*held])
        lowbit.refuse_quantised(chosen)
        selector.finish(job.report)
        rules.finish()
        gone = job.report.counts.get("discarded", set())
        job.metadata = lowbit.carry_metadata(sources[0], {key: key for key in sources[0].specs if key not in gone})

    def _units(self, job: Job, name: str, refs: list[Ref | None]) -> list[Unit]:
        held = [ref for ref in refs if ref]
        first, mode = held[0], MODES.get(self.mode)
        shape = first.spec.shape
        if not all(lowbit.is_float(ref.spec) for ref in held) or not first.spec.numel:
            if any(lowbit.is_low_bit(ref.spec) for ref in held):
                job.report.note("low-bit, so copied from A unmerged", name)
            return _kept(first, name)
        if mode and mode.keeps_token_embeddings and name.startswith(_TOKEN_EMBEDDINGS):
            return _kept(first, name)
        for ref in held:
            if ref.spec.shape != shape and self.shapes == "keep":
                job.report.note("kept as in A, because the shapes differ", name)
                return _kept(first, name)
            if ref.spec.shape != shape and (self.shapes == "error" or len(ref.spec.shape) != len(shape)):
                raise ModelUtilsError(
                    f"{first} has shape {list(shape)} but {ref} has {list(ref.spec.shape)}; if the models do belong "
                    "together, choose --shapes keep, pad or interpolate"
                )
        if len(held) < len(refs) and self.mismatch == "error":
            raise ModelUtilsError(f"{first} is missing from another input")
        if len(refs) == 1 or (len(held) < len(refs) and self.mismatch == "skip"):
            job.report.note("copied unmerged, because another input lacks them", name)
            return _kept(first, name)
        dtype = self.model_dtype(held)
        config = None if mode else cwb_config(presets.DENSE, self.preset, self.config)
        gamma = self.gamma if self.gamma is not None else 0.99 if len(refs) == 2 else 0.5

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            align = ALIGNMENTS.get(self.shapes, ALIGNMENTS["pad"])
            inputs = [align(tensors[ref], shape) if ref else torch.zeros_like(tensors[first]) for ref in refs]
            if config:
                blender = cwb.Blender(config)
                result = blender.dense(inputs, dtype)
                job.report.measure(name, blender.figures())
                return {name: result}
            settings = Settings(
                self.alpha, self.beta, gamma, self.delta, self.epsilon, self.zeta, noise(self.seed, name), dtype
            )
            return {name: MODES[self.mode].function(settings, *inputs)}

        job.report.count("merged", name)
        extras = _kept(first, name)[1:]
        return [Unit(name, held, {name: Spec(dtype, shape)}, compute), *extras]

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


def _kept(ref: Ref, name: str) -> list[Unit]:
    return [copy(Ref(ref.source, key), new) for key, new in lowbit.renamed(ref.source, ref.key, name).items()]
