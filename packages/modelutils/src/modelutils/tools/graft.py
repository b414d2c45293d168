"""Blending parts of a donor into a model, which need not share its architecture."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.lora.counterparts import Counterparts, Operand, Piece
from modelutils.lora.layout import Layout
from modelutils.maths import cwb, presets
from modelutils.maths.modes import resample_rows
from modelutils.maths.slabs import energy
from modelutils.pipeline import Job, Unit
from modelutils.storage.header import Spec
from modelutils.storage.source import Tensors
from modelutils.tools.controls import CustomConfig, Selecting, Selector, cwb_config, preset_option
from modelutils.tools.embeddings import MAX_VECTORS
from modelutils.tools.keeping import Keeper, note_decoded
from modelutils.tools.options import Choice, File, Lines, Number
from modelutils.tools.stacking import open_model
from modelutils.tools.tool import MODELS

_BLOCK = re.compile(r"(.*?(?:^|\.)(?:layers|(?:double_|single_|transformer_|joint_)?blocks))\.(\d{1,9})\.")
_UNCOUNTED = re.compile(r"text_embedder|token_refiner")
_BLOCK_RULES = {  # (number, the last number in its list) -> whether the block is grafted
    "interleaved_even": lambda number, last: number % 2 == 0,
    "interleaved_odd": lambda number, last: number % 2 == 1,
    "all_after_protected": lambda number, last: True,
    "back_half_only": lambda number, last: number >= (last + 1) // 2,
    "none": lambda number, last: False,
}


def _words(expression: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|\.)(?:{expression})\.")


_ATTENTION = _words(r"qkv(_proj)?|proj\.[qkvo]|(\w+_)?attn\d?|attention|[qk]_norm|to_([qkv]|out)")
_FEED_FORWARD = _words(r"ffn(_up_gate|_up|_gate|_down)?|(img_|txt_)?mlp|ff|feed_forward|fc[12]|w[123]")
_OUTPUT = _words(r"(to_out(\.0)?|o|wo|out|o(ut)?_proj|proj)(?=\.(weight|bias)$)")
_PARTS: dict[str, list[tuple[re.Pattern[str], float, float]]] = {  # the layers of each, with their span of the rows
    "all": [(re.compile(""), 0, 1)],
    "value_and_output": [(_words(r"qkv(_proj)?"), 2 / 3, 1), (_words("v|wv|to_v|v_proj"), 0, 1), (_OUTPUT, 0, 1)],
    "output_only": [(_OUTPUT, 0, 1)],
    "up_only": [(_words("ffn_up_gate"), 0, 1 / 2), (_words(r"ffn_up|fc1|w1|up_proj|(ff\.net|ffn|\w*mlp)\.0"), 0, 1)],
    "down_only": [(_words(r"ffn_down|fc2|w2|down_proj|(ff\.net|ffn|\w*mlp)\.2"), 0, 1)],
}


def _blocks(kind: str) -> Choice:
    return Choice(f"In which blocks, counted from 0, the {kind} layers are grafted.", tuple(_BLOCK_RULES))


@dataclass
class Graft(Selecting):
    """Blend a donor's attention and feed-forward layers into chosen blocks of a model. Their sizes may differ."""

    command, title, categories = "graft", "Graft onto {}", MODELS

    base: Annotated[Path, File("The model. The result has its keys, shapes and dtypes.")]
    donor: Annotated[Path, File("The model whose layers are blended in.")]
    _: KW_ONLY
    protect_early_blocks: Annotated[int, Number("This many blocks at the start stay as they are.", 0, 1000, True)] = 2
    attention_block_rule: Annotated[str, _blocks("attention")] = "interleaved_even"
    attention_subpart: Annotated[
        str, Choice("Which attention layers are grafted.", ("all", "value_and_output", "output_only"))
    ] = "all"
    attention_preset: Annotated[str, preset_option(presets.DENSE, of="attention layers")] = "robust_medn"
    ffn_block_rule: Annotated[str, _blocks("feed-forward")] = "all_after_protected"
    ffn_subpart: Annotated[str, Choice("Which feed-forward layers are grafted.", ("all", "up_only", "down_only"))] = (
        "all"
    )
    ffn_preset: Annotated[str, preset_option(presets.DENSE, of="feed-forward and other layers")] = "balanced_mean"
    attention_config: CustomConfig = ""
    ffn_config: CustomConfig = ""
    key_map: Annotated[
        Sequence[str],
        Lines("'donor -> base': tensors, or whole layers or blocks, to graft whatever the rules say.", advanced=True),
    ] = ()

    def plan(self, job: Job) -> Iterator[Unit]:
        base, donor = open_model(job, self.base), open_model(job, self.donor)
        attention = cwb_config(presets.DENSE, self.attention_preset, self.attention_config)
        other = cwb_config(presets.DENSE, self.ffn_preset, self.ffn_config)
        selector, keeper, counterparts = Selector(self), Keeper(job, base.source), Counterparts(base, donor)
        mapped = self._mapped(base, donor)
        last: dict[str, int] = defaultdict(int)
        for block in filter(None, map(_BLOCK.match, base.keys)):
            last[block[1]] = max(last[block[1]], int(block[2]))
        for key in base.keys:
            ours, verdict = Operand.stored(base.decoder, key), selector.verdict([key])
            if verdict == "discard":
                job.report.count("discarded", key)
                continue
            span = (0.0, 1.0) if key in mapped else self._span(key, last)
            if verdict == "process" and span and ours.decodable and ours.shape:
                theirs = mapped.get(key) or counterparts.of_key(key) or _regrouped(key, base, donor)
                if theirs and theirs.decodable and theirs.shape:
                    yield self._unit(job, ours, theirs, span, attention if _ATTENTION.search(key) else other)
                    continue
                job.report.note(f"kept, because {donor.source.name} lacks them", key)
            yield from keeper.keep(ours, key)
        selector.finish(job.report)
        if "grafted" not in job.report.counts:
            raise ModelUtilsError(
                f"no layer of {donor.source.name} is both chosen and named as one of {base.source.name}; loosen the "
                "block rules, or pair the layers with --key-map"
            )
        yield from keeper.finish()

    def _span(self, key: str, last: dict[str, int]) -> tuple[float, float] | None:
        """The share of the tensor's rows that the rules choose."""
        block = None if _UNCOUNTED.search(key) else _BLOCK.match(key)
        if block and int(block[2]) < self.protect_early_blocks:
            return None
        if _ATTENTION.search(key):
            rule, part = self.attention_block_rule, self.attention_subpart
        elif _FEED_FORWARD.search(key):
            rule, part = self.ffn_block_rule, self.ffn_subpart
        else:
            return (0, 1) if self.include else None
        if not (_BLOCK_RULES[rule](int(block[2]), last[block[1]]) if block else self.include):
            return None
        return next(((start, end) for layers, start, end in _PARTS[part] if layers.search(key)), None)

    def _mapped(self, base: Layout, donor: Layout) -> dict[str, Operand]:
        mapped = {}
        for line in self.key_map:
            sides = [side.strip().removesuffix(".") for side in re.split(r"->|=>?", line)]
            if len(sides) != 2 or not all(sides):
                raise ModelUtilsError(f"expected 'donor -> base' in the key map, not '{line}'")
            theirs, ours = (_under(name, layout) for name, layout in zip(sides, (donor, base), strict=True))
            if not (ends := theirs.keys() & ours.keys()):
                raise ModelUtilsError(f"'{line}' pairs no tensors; `modelutils inspect` lists their names")
            for end in ends:
                if ours[end] in mapped:
                    raise ModelUtilsError(f"the key map gives {ours[end]} two donors")
                mapped[ours[end]] = Operand.stored(donor.decoder, theirs[end])
        return mapped

    def _unit(self, job: Job, ours: Operand, theirs: Operand, span: tuple[float, float], config: cwb.Config) -> Unit:
        key, dtype = ours.refs[0].key, ours.weights[0].dtype
        refitted = ours.shape != theirs.shape
        reshaped = math.prod(ours.shape) == math.prod(theirs.shape) or not 1 < len(ours.shape) == len(theirs.shape)
        if not reshaped and ours.shape[0] != theirs.shape[0]:
            config = dataclasses.replace(config, alignment_method="similarity")
        by_similarity = config.alignment_method == "similarity" and len(ours.shape) > 1
        if by_similarity and max(ours.shape[0], theirs.shape[0]) > MAX_VECTORS:
            raise ModelUtilsError(f"{ours} or its donor has over {MAX_VECTORS} rows, too many to match; exclude it")

        def part(tensor: Tensor) -> Tensor:
            return tensor[round(span[0] * len(tensor)) : round(span[1] * len(tensor))]

        def compute(tensors: Tensors) -> dict[str, Tensor]:
            result, given = ours.values(tensors), theirs.values(tensors)
            if reshaped:
                given = resample_rows(given.reshape(1, -1), result.numel()).reshape(result.shape)
            else:
                given = resample_rows(given.flatten(1), result[0].numel()).reshape(-1, *result.shape[1:])
            own, given, blender = part(result), part(given), cwb.Blender(config)
            if not (len(own) and len(given)):
                return {key: result}
            if by_similarity:
                blended = blender.onto(own.flatten(1).float(), given.flatten(1).float()).reshape(own.shape)
            else:
                blended = blender.dense([own, given])
            if refitted or config.rescale_norm:
                blended *= math.sqrt(energy(own) / (energy(blended) or math.inf))
            own.copy_(blended)
            job.report.measure(key, blender.figures())
            return {key: result}

        note_decoded(job, [*ours.weights, *theirs.weights])
        job.report.count("grafted", key)
        if refitted:
            job.report.count("resampled to the base's shape", key)
        return Unit(key, [*ours.reads, *theirs.reads], {key: Spec(dtype, ours.shape)}, compute)


def _under(name: str, layout: Layout) -> dict[str, str]:
    """The keys that are this name or begin with it, with or without the wrapper, by the rest of each."""
    return {
        key[len(start) :]: key
        for start in (name, layout.wrapper + name)
        for key in layout.keys
        if f"{key}.".startswith(f"{start}.")
    }


def _regrouped(key: str, base: Layout, donor: Layout) -> Operand | None:
    """`proj.qkv` joined from the donor's `proj.q`, `proj.k` and `proj.v`, or one of those cut from its `proj.qkv`."""
    if not (found := re.fullmatch(r"(.*\.proj\.)(qkv|q|k|v)(\.\w+)", donor.wrapper + key.removeprefix(base.wrapper))):
        return None
    names = [found[1] + part + found[3] for part in ("qkv" if found[2] == "qkv" else ["qkv"])]
    if not all(name in donor.source.specs and donor.decoder.shape(name) for name in names):
        return None
    pieces = [Piece(name, donor.decoder.shape(name)) for name in names]
    if found[2] != "qkv":
        rows, *columns = pieces[0].shape
        pieces = [Piece(names[0], (rows // 3, *columns), "qkv".index(found[2]) * (rows // 3))]
    return Operand.stacked(donor.decoder, pieces)
