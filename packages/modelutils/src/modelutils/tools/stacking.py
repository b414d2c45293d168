"""What merging LoRAs and applying them have in common: several inputs, each with its strengths."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from modelutils.errors import ModelUtilsError, some
from modelutils.lora import keys
from modelutils.lora.layout import Layout
from modelutils.lora.targets import Member, locate, require_one_family
from modelutils.patterns import parse_settings
from modelutils.pipeline import Job
from modelutils.storage.source import Source
from modelutils.tools.controls import Ruled, Rules, Saving
from modelutils.tools.options import Number, PerInput
from modelutils.tools.tool import checked

_STRENGTH = Number("", -100, 100)
_ENDS = re.compile(r"img_in|x_embedder|conv_(in|out)|input_blocks_0_0|patch_embed|final_layer_linear|head_head|out_2")


def open_model(job: Job, path: Path) -> Layout:
    source = job.open(path)
    if keys.is_lora(source):
        raise ModelUtilsError(f"{source.name} is a LoRA, but a model is needed in its place")
    return Layout(source)


def parse_lora(job: Job, source: Source) -> keys.Lora:
    """Also tells where ComfyUI would read the file otherwise than its trainer meant."""
    lora = keys.parse(source)
    scaled = [patch for patch in lora.patches if patch.stated_scale != 1]
    if shares := sorted({f"{1 / patch.stated_scale:.3g}" if patch.stated_scale else "inf" for patch in scaled}):
        job.report.note(
            f"scaled by the alpha in the settings of {source.name}. ComfyUI ignores that alpha, so it applies the "
            f"input at {some(shares)} times the trained strength",
            *(patch.name for patch in scaled),
        )
    job.report.note(
        f"read as a DoRA, as PEFT does. ComfyUI ignores the magnitudes in {source.name}, and applies only its factors",
        *(patch.name for patch in lora.patches if "magnitude" in patch.parts),
    )
    alpha, rank = (source.metadata.get(f"ss_network_{name}", "").removesuffix(".0") for name in ("alpha", "dim"))
    if alpha.replace(".", "").isdigit() and alpha != rank and not any(patch.has_alpha for patch in lora.patches):
        # kohya's scripts always write alpha tensors, so a converter has removed them, and will have folded them in.
        job.report.note(f"not applied, here or in ComfyUI, as {source.name} has no alpha tensors", "ss_network_alpha")
    return lora


def located(loras: Sequence[keys.Lora], layout: Layout | None) -> list[Member]:
    """The patches of all inputs. Each input must have something to do with the model, if there is one."""
    members = locate(loras, layout)
    for number, lora in enumerate(loras):
        if layout and not any(member.parameter for member in members if member.input == number):
            raise ModelUtilsError(
                f"{lora.source.name} matches nothing in {layout.source.name}; it was made for another model "
                f"(its layers: {some([patch.name for patch in lora.patches])})"
            )
    return members


@dataclass(kw_only=True)
class Stacking(Ruled, Saving):
    strength: Annotated[Sequence[float], PerInput("Of each LoRA; may be negative. Unset: 1.", -100, 100)] = ()
    text_strength: Annotated[
        Sequence[float], PerInput("Of each LoRA in the text encoders. Unset: the same as its strength.", -100, 100)
    ] = ()

    def stack(self, job: Job, paths: Sequence[Path], layout: Layout | None) -> tuple[list[Member], "Strengths"]:
        loras = [parse_lora(job, job.open(path)) for path in paths]
        for lora in loras:
            job.report.note(f"left out of {lora.source.name}, as ComfyUI ignores them too", *lora.ignored)
        if layout is None:
            require_one_family(loras)
        members = located(loras, layout)
        return _without_misfits(job, members, layout) if layout else members, Strengths(self, len(paths))


def _without_misfits(job: Job, members: list[Member], layout: Layout) -> list[Member]:
    """A model for inpainting or control has wider ends than its base. ComfyUI skips them and patches the rest."""
    usable = [(member, member.parameter.shape) for member in members if member.parameter and not member.patch.fault]
    fitting = {member.input for member, shape in usable if member.fits(shape) and not _ENDS.match(member.target[1])}
    misfits = [m for m, shape in usable if m.input in fitting and _ENDS.match(m.target[1]) and not m.fits(shape)]
    what = f"left out, as ComfyUI would, because {layout.source.name} has other input or output channels"
    job.report.note(what, *(member.patch.name for member in misfits))
    return [member for member in members if not any(member is misfit for misfit in misfits)]


class Strengths:
    """A rule's `strength` multiplies that of every input in its layers, and `strength2` that of the second alone."""

    def __init__(self, tool: Stacking, count: int) -> None:
        self._model = _each(tool.strength or [1.0], count, "strength")
        self._text = _each(tool.text_strength or self._model, count, "text strength")
        names = ["strength", *(f"strength{number + 1}" for number in range(count))]

        def factors(text: str) -> dict[str, float]:
            return {name: checked(name, _STRENGTH, value) for name, value in parse_settings(text, names).items()}

        self.rules: Rules[dict[str, float]] = Rules(tool, {}, factors)

    def weigh(self, group: Sequence[Member]) -> list[tuple[Member, float]]:
        """The patches of one target that have a strength, each with it. A rule may use any input's name for it."""
        shared = [name for member in group if member.start is None for name in member.names]
        weighted = [(member, self._of(member, [*member.names, *shared])) for member in group]
        return [(member, strength) for member, strength in weighted if strength]

    def _of(self, member: Member, names: Sequence[str]) -> float:
        factors = self.rules.settings(names)
        own = (self._text if member.in_text_encoder else self._model)[member.input]
        return own * factors.get("strength", 1.0) * factors.get(f"strength{member.input + 1}", 1.0)


def _each(values: Sequence[float], count: int, what: str) -> Sequence[float]:
    if len(values) not in (1, count):
        raise ModelUtilsError(f"{len(values)} values of {what} for {count} LoRAs; give one for each, or one for all")
    return list(values) * (count // len(values))
