"""Changing how a model's weights are stored: as floats, in ComfyUI's scaled formats, or as GGUF."""

import re
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.lora import keys
from modelutils.lora.counterparts import Operand
from modelutils.lora.layout import DIFFUSION, Layout, Parameter
from modelutils.maths import blocks, quantise
from modelutils.pipeline import Job, Unit, copy
from modelutils.storage import lowbit
from modelutils.storage.header import Spec
from modelutils.storage.source import Ref, Tensors
from modelutils.tools.controls import DTYPES, Selecting, Selector
from modelutils.tools.keeping import Keeper, cast, note_decoded
from modelutils.tools.options import File, Variant, Variants

_SCALED = {"fp8": torch.float8_e4m3fn, "fp8-e5m2": torch.float8_e5m2, "int8": torch.int8, "int8-convrot": torch.int8}
_TYPES = {
    "fp16": "16-bit floats. Decodes a quantised file.",
    "bf16": "16-bit floats with a wider range and less precision. Decodes a quantised file.",
    "fp32": "32-bit floats. Decodes a quantised file.",
    "fp8": "8 bits for the large linear layers, with an error of about 2.6%.",
    "fp8-e5m2": "As fp8, with a wider range and twice the error.",
    "int8": "8 bits for the large linear layers, with an error of about 1%, or more where a row has outliers.",
    "int8-convrot": "As int8, after a rotation that spreads outliers. Suits cards that multiply int8.",
    "Q8_0": "A GGUF file of the diffusion model, at 8.5 bits a weight. The error is about 0.5%.",
    "Q6_K": "A GGUF file of the diffusion model, at 6.6 bits a weight. The error is about 1.8%.",
    "Q5_K": "A GGUF file of the diffusion model, at 5.5 bits a weight. The error is about 3.6%.",
    "Q4_K": "A GGUF file of the diffusion model, at 4.5 bits a weight. The error is about 7%.",
}
_ROTATIONS = (256, 64)
_ERROR = "quantisation error"
# The layers inside a model's repeated blocks hold nearly all of its weight. Those outside are the sensitive ones.
_IN_BLOCK = re.compile(r"(blocks?|layers|refiner)\.\d+\.|middle_block\.")
_NOT_LINEAR = re.compile(r"embed|attention_bias|table|router|\.gate$")
# Layers that mark PixArt, CogVideoX and PixelDiT, whose checkpoints ComfyUI loads without any text encoder's scales.
_LOSES_SCALES = ("t_block.1", "blocks.0.norm1.linear", "pixel_embedder.proj")
_ARCHITECTURES = {  # the names that ComfyUI-GGUF admits, each with the start of a layer's name that marks the family
    "hidream": "double_stream_blocks.",
    "hyvid": "txt_in.individual_token_refiner.",
    "flux": "double_blocks.",
    "sd3": "joint_blocks.",
    "aura": "double_layers.",
    "sdxl": "label_emb.",
    "sd1": "input_blocks.",
    "ltxv": "patchify_proj",
    "wan": "head.modulation",
    "lumina2": "cap_embedder.",
    "qwen_image": "transformer_blocks.0.img_mod.",
    "cosmos": "blocks.0.adaln_modulation_",
}


def _reads_scales(parameter: Parameter) -> bool:
    """Whether this marks T5-XXL or a language model. Other text encoders ComfyUI loads without their scales."""
    if parameter.layer == "encoder.block.23.layer.1.DenseReluDense.wi_1":
        return parameter.shape[:1] == (10240,)
    return parameter.layer in (
        "encoder.block.23.layer.1.DenseReluDense.wi",
        "model.layers.0.self_attn.k_proj",
        "model.layers.0.linear_attn.in_proj_a",
    )


def _quantisable(layout: Layout) -> set[str]:
    if keys.is_lora(layout.source):
        return set()
    if layout.in_diffusers_names:
        raise ModelUtilsError(
            f"{layout.source.name} has Diffusers' layer names; ComfyUI renames those as it loads them and would lose "
            "the scales, so quantise the single-file version of the model"
        )
    encoders = tuple(marker.root.removesuffix(marker.layer) for marker in filter(_reads_scales, layout.parameters))
    if any(each.component == DIFFUSION and each.layer in _LOSES_SCALES for each in layout.parameters):
        encoders = ()
    return {
        parameter.key
        for parameter in layout.parameters
        if parameter.component == DIFFUSION or parameter.root.startswith(encoders)
        if parameter.key.endswith(".weight") and len(parameter.shape) == 2
        if _IN_BLOCK.search(parameter.layer) and not _NOT_LINEAR.search(parameter.layer) and min(parameter.shape) >= 16
    }


@dataclass
class Convert(Selecting):
    """Convert to another dtype, to the fp8 and int8 files that ComfyUI loads, or to GGUF."""

    command, title = "convert", "Convert {}"

    file: Annotated[Path, File("The file.")]
    _: KW_ONLY
    dtype: Annotated[
        str, Variants("How the weights are stored.", {name: Variant(text) for name, text in _TYPES.items()})
    ] = "fp16"

    @property
    def suffixes(self) -> tuple[str, ...]:
        return (".gguf",) if self.dtype in blocks.BLOCK_TYPES else super().suffixes

    def plan(self, job: Job) -> Iterator[Unit]:
        layout, selector = Layout(job.open(self.file)), Selector(self)
        linear = set() if self.dtype in DTYPES else _quantisable(layout)
        chosen = {}
        for key, bundle in lowbit.bundles(layout.source).items():
            if (verdict := selector.verdict(bundle)) == "discard":
                job.report.count("discarded", key)
            else:
                chosen[key] = layout.decoder.find(key) if verdict == "process" else None
                if verdict == "process" and not chosen[key] and lowbit.quantised_keys(layout.source, [key]):
                    job.report.note("in a format that cannot be decoded, so copied as they are", key)
        selector.finish(job.report)
        linear = {key for key in linear if chosen.get(key)}
        yield from (self._as_gguf if self.dtype in blocks.BLOCK_TYPES else self._as_safetensors)(
            job, layout, chosen, linear
        )
        if self.dtype not in DTYPES and "quantised" not in job.report.counts:
            raise ModelUtilsError(
                f"{layout.source.name} has nothing to quantise. GGUF is for the linear layers of diffusion models; "
                "fp8 and int8 also for those of T5-XXL and of language models such as Qwen, Gemma and Llama"
            )

    def _as_safetensors(
        self, job: Job, layout: Layout, chosen: dict[str, lowbit.Weight | None], linear: set[str]
    ) -> Iterator[Unit]:
        keeper = Keeper(job, layout.source)
        for key, weight in chosen.items():
            if weight and key in linear and (unit := self._scaled(job, weight)):
                yield unit
            elif (
                weight
                and DTYPES.get(self.dtype, weight.ref.spec.dtype) != weight.ref.spec.dtype
                and not key.endswith(".alpha")
            ):
                job.report.count("decoded" if weight.storage else "converted", key)
                yield cast(job, weight, key, DTYPES[self.dtype])
                yield from keeper.companions(weight)
            else:
                job.report.count("copied", key)
                yield from keeper.keep(Operand.stored(layout.decoder, key), key)
        yield from keeper.finish()

    def _scaled(self, job: Job, weight: lowbit.Weight) -> Unit | None:
        """None if the weight is stored so already."""
        key, (rows, depth), dtype = weight.ref.key, weight.shape, _SCALED[self.dtype]
        rotation = next((size for size in _ROTATIONS if depth % size == 0), 0) * self.dtype.endswith("convrot")
        if (weight.storage, weight.rotation) == (lowbit.PLAIN_FORMATS[dtype], rotation):
            return None
        by_row = dtype == torch.int8  # fp8 has an exponent for each value
        settings = lowbit.settings_bytes(dtype, rotation)
        writes = {
            key: Spec(dtype, weight.shape),
            f"{key}_scale": Spec(torch.float32, (rows, 1) if by_row else ()),
            f"{key.removesuffix('weight')}comfy_quant": Spec(torch.uint8, (len(settings),)),
        }

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            values = lowbit.rotate(weight.values(tensors), rotation)
            scale = quantise.scale_for(values, dtype, by_row)
            stored, lost, whole = quantise.encode(values, dtype, scale)
            job.report.residual(_ERROR, key, lost, whole)
            return dict(zip(writes, (stored, scale, torch.tensor(list(settings))), strict=True))

        note_decoded(job, [weight])
        job.report.count("quantised", key)
        return Unit(key, weight.refs, writes, compute)

    def _as_gguf(
        self, job: Job, layout: Layout, chosen: dict[str, lowbit.Weight | None], linear: set[str]
    ) -> Iterator[Unit]:
        from modelutils.storage.gguf_file import GGUFWriter

        types: dict[str, str] = {}
        for key in chosen:
            name, weight = key.removeprefix(layout.wrapper), layout.decoder.find(key)
            if key not in layout.wrapped:
                job.report.note("left out, as a GGUF file holds only the diffusion model", key)
            elif weight and key in linear and (kind := self._block_type(weight)):
                types[name] = kind
                yield self._in_blocks(job, weight, name, kind)
            elif weight or lowbit.quantised_keys(layout.source, [key]):
                weight = layout.decoder.require(key)
                # ComfyUI-GGUF casts only a layer's weight as it is used, and gives a shape to bf16 only in a matrix.
                narrow = key.endswith(".weight") and len(weight.shape) in ((2,), (2, 4))[weight.dtype == torch.float16]
                yield cast(job, weight, name, weight.dtype if narrow and weight.dtype.itemsize == 2 else torch.float32)
            elif not key.endswith(lowbit.LEGACY_MARKER):
                yield self._integers(Ref(layout.source, key), name)
        layers = [parameter.layer for parameter in layout.parameters if parameter.component == DIFFUSION]
        marked = (name for name, start in _ARCHITECTURES.items() if any(layer.startswith(start) for layer in layers))
        if not (architecture := next(marked, "")):
            job.report.note("labelled as flux, since ComfyUI-GGUF has no name for its family", layout.source.name)
        job.metadata = lowbit.carry_metadata(layout.source, {})
        job.container = partial(GGUFWriter, architecture=architecture or "flux", blocks=types)

    @staticmethod
    def _integers(ref: Ref, name: str) -> Unit:
        if not ref.spec.dtype.is_signed or ref.spec.dtype.is_complex or ref.spec.dtype in lowbit.FP8:
            raise ModelUtilsError(f"GGUF has no type for {ref}, which is {ref.spec.dtype}; leave it out with --discard")
        return copy(ref, name)

    def _block_type(self, weight: lowbit.Weight) -> str | None:
        """A row must be whole blocks."""
        return next(
            (name for name in (self.dtype, "Q8_0") if weight.shape[1] % blocks.BLOCK_TYPES[name].elements == 0), None
        )

    def _in_blocks(self, job: Job, weight: lowbit.Weight, name: str, kind: str) -> Unit:
        (rows, depth), block = weight.shape, blocks.BLOCK_TYPES[kind]
        writes = {name: Spec(torch.uint8, (rows, depth // block.elements * block.nbytes))}
        job.report.count("quantised", weight.ref.key)
        if kind != self.dtype:
            job.report.count(f"in {kind}, as their rows are no multiple of 256", name)
        if weight.storage == kind and weight.ref.spec == writes[name]:
            return copy(weight.ref, name)

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            stored, lost, whole = blocks.encode(weight.values(tensors), kind)
            job.report.residual(_ERROR, name, lost, whole)
            return {name: stored}

        note_decoded(job, [weight])
        return Unit(name, weight.refs, writes, compute)
