"""The tools that change how one file is stored: rename, prune and convert."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError, some
from modelutils.lora import keys
from modelutils.lora.layout import DIFFUSION, Layout, Parameter
from modelutils.maths import quantise
from modelutils.patterns import Pattern, Patterns
from modelutils.pipeline import Job, Unit, copy
from modelutils.storage import lowbit
from modelutils.storage.source import Ref, Source, Spec, Tensors
from modelutils.tools.controls import DTYPES, Selecting, Selector
from modelutils.tools.options import Choice, File, Flag, Lines
from modelutils.tools.tool import Tool

_LOW_BIT = {"fp8": torch.float8_e4m3fn, "fp8-e5m2": torch.float8_e5m2, "int8": torch.int8}
# The layers inside a model's repeated blocks hold nearly all of its weight. Those outside are the sensitive ones.
_IN_BLOCK = re.compile(r"(blocks?|layers|refiner)\.\d+\.")
_NOT_LINEAR = re.compile(r"embed|attention_bias|table|router|\.gate$")
# Layers that mark PixArt, CogVideoX and PixelDiT, whose checkpoints ComfyUI loads without any text encoder's scales.
_LOSES_SCALES = ("t_block.1", "blocks.0.norm1.linear", "core.pixel_embedder.proj")


def _reads_scales(parameter: Parameter) -> bool:
    """Whether this marks T5-XXL or a language model. Other text encoders ComfyUI loads without their scales."""
    if parameter.layer == "encoder.block.23.layer.1.DenseReluDense.wi_1":
        return parameter.shape[:1] == (10240,)
    return parameter.layer in (
        "encoder.block.23.layer.1.DenseReluDense.wi",
        "model.layers.0.self_attn.k_proj",
        "model.layers.0.linear_attn.in_proj_a",
    )


def _copies(job: Job, source: Source, names: Mapping[str, str]) -> Iterator[Unit]:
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
            expression = Pattern(old).expression
            if not any(map(expression.search, names)):
                raise ModelUtilsError(f"no tensor's name matches {old}")
            try:
                names = [expression.sub(new, name) for name in names]
            except (re.error, IndexError) as error:
                raise ModelUtilsError(f"{new} is not a valid replacement: {error}") from None
        return {key: name for key, name in zip(keys, names, strict=True) if key != name}


@dataclass
class Prune(Tool):
    """Remove tensors, copying the others byte for byte. LoRA layers and quantised weights go whole."""

    command, title = "prune", "Prune {} Keys"

    file: Annotated[Path, File("The file.")]
    _: KW_ONLY
    discard: Annotated[Sequence[str], Lines("Remove what matches a pattern.")] = ()
    include: Annotated[Sequence[str], Lines("Remove all that matches none of these patterns.")] = ()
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


@dataclass
class Convert(Selecting):
    """Convert to another dtype, or to the scaled fp8 and int8 files that ComfyUI loads."""

    command, title = "convert", "Convert {}"

    file: Annotated[Path, File("The file.")]
    _: KW_ONLY
    dtype: Annotated[
        str, Choice("fp8 and int8 quantise the large linear layers; the others also decode them.", (*DTYPES, *_LOW_BIT))
    ] = "fp16"

    def plan(self, job: Job) -> Iterator[Unit]:
        source = job.open(self.file)
        selector, decoder = Selector(self), lowbit.Decoder(source)
        linear = self._quantisable(source) if self.dtype in _LOW_BIT else set()
        copied: list[str] = []
        for key, bundle in lowbit.bundles(source).items():
            spec, verdict = source.specs[key], selector.verdict(bundle)
            weight = decoder.find(key) if verdict == "process" and not key.endswith(lowbit.LEGACY_MARKER) else None
            if verdict == "discard":
                job.report.count("discarded", key)
            elif weight and key in linear and lowbit.is_float(spec):
                yield self._quantised(job, weight.ref)
            elif weight and DTYPES.get(self.dtype, spec.dtype) != spec.dtype and not key.endswith(".alpha"):
                job.report.count("converted" if lowbit.is_float(spec) else "decoded", key)
                yield self._cast(weight)
                copied += bundle[1:] if lowbit.is_float(spec) else []
            else:
                if verdict == "process" and lowbit.is_low_bit(spec) and len(spec.shape) > 1:
                    job.report.note("low-bit, so copied as they are", key)
                copied += bundle
        selector.finish(job.report)
        if self.dtype in _LOW_BIT and "quantised" not in job.report.counts:
            raise ModelUtilsError(
                f"{source.name} has nothing to quantise: ComfyUI loads fp8 and int8 only for the linear layers of "
                "diffusion models, of T5-XXL and of language models such as Qwen, Gemma and Llama"
            )
        markers = [key.removesuffix(lowbit.LEGACY_MARKER) for key in copied if key.endswith(lowbit.LEGACY_MARKER)]
        for prefix in markers:
            if not any(key.startswith(prefix) and key.endswith(".scale_weight") for key in copied):
                copied.remove(prefix + lowbit.LEGACY_MARKER)
        job.report.counts["copied"].update(copied)
        yield from _copies(job, source, {key: key for key in copied})

    def _quantisable(self, source: Source) -> set[str]:
        if keys.is_lora(source):
            return set()
        layout = Layout(source)
        if layout.in_diffusers_names:
            raise ModelUtilsError(
                f"{source.name} has Diffusers' layer names; ComfyUI renames those as it loads them and would lose the "
                "scales, so quantise the single-file version of the model"
            )
        encoders = tuple(marker.root.removesuffix(marker.layer) for marker in filter(_reads_scales, layout.parameters))
        if any(each.component == DIFFUSION and each.layer in _LOSES_SCALES for each in layout.parameters):
            encoders = ()
        return {
            parameter.key
            for parameter in layout.parameters
            if parameter.component == DIFFUSION or parameter.root.startswith(encoders)
            if parameter.key.endswith(".weight") and len(parameter.shape) == 2
            if _IN_BLOCK.search(parameter.layer) or "middle_block." in parameter.layer
            if not _NOT_LINEAR.search(parameter.layer) and min(parameter.shape) >= 16
        }

    def _cast(self, weight: lowbit.Weight) -> Unit:
        key, shape = weight.ref.key, weight.ref.spec.shape

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            return {key: weight.decode(tensors)}

        return Unit(key, weight.refs, {key: Spec(DTYPES[self.dtype], shape)}, compute)

    def _quantised(self, job: Job, ref: Ref) -> Unit:
        dtype, layer = _LOW_BIT[self.dtype], ref.key.removesuffix("weight")
        by_row = dtype == torch.int8  # fp8 has an exponent for each value
        writes = {
            ref.key: Spec(dtype, ref.spec.shape),
            f"{layer}weight_scale": Spec(torch.float32, (ref.spec.shape[0], 1) if by_row else ()),
            f"{layer}comfy_quant": lowbit.SETTINGS,
        }

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            scale = quantise.scale_for(tensors[ref], dtype, by_row)
            stored, lost, whole = quantise.encode(tensors[ref], dtype, scale)
            job.report.residual("quantisation error", ref.key, lost, whole)
            return dict(zip(writes, (stored, scale, lowbit.settings_tensor(dtype)), strict=True))

        job.report.count("quantised", ref.key)
        return Unit(ref.key, [ref], writes, compute)
