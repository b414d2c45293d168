"""The groups of options that several tools share."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import torch

from modelutils.errors import ModelUtilsError
from modelutils.lora.keys import flat
from modelutils.lora.output import exact_dtype
from modelutils.maths import cwb, lowrank
from modelutils.patterns import Patterns, Rule, parse_settings
from modelutils.report import Report
from modelutils.storage.lowbit import Weight
from modelutils.storage.source import Ref
from modelutils.tools.options import Choice, Flag, Lines, Number, Option, Text, Variant, Variants, using
from modelutils.tools.tool import Tool, checked

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
MAX_RANK = 16384

Seed = Annotated[int, Number("Seeds the random masks; each layer gets its own.", 0, 2**32 - 1, True, advanced=True)]
Mismatch = Annotated[
    str,
    Choice(
        "For a layer that an input lacks: go on without that input, count it as zeros, or stop.",
        ("skip", "zeros", "error"),
        advanced=True,
    ),
]
CustomConfig = Annotated[
    str, Text("CWB: settings that replace the preset, as in 'consensus_type:mean power_alpha:3'.", advanced=True)
]


class Selector:
    def __init__(self, tool: "Selecting") -> None:
        self._lists = [Patterns(lines, tool.glob) for lines in (tool.include, tool.exclude, tool.discard)]

    def verdict(self, names: Sequence[str]) -> str:
        """process, exclude or discard"""
        included, excluded, discarded = (patterns.find(names) for patterns in self._lists)
        if discarded:
            return "discard"
        return "exclude" if excluded or (self._lists[0] and not included) else "process"

    def finish(self, report: Report) -> None:
        include = self._lists[0]
        if include and len(include.unused()) == len(include.patterns):
            raise ModelUtilsError(f"no layer matches what is to be included: {', '.join(include.unused())}")
        report.note("patterns that match nothing", *(text for patterns in self._lists for text in patterns.unused()))


@dataclass(kw_only=True)
class Selecting(Tool):
    include: Annotated[
        Sequence[str], Lines("Work only on layers that match a pattern.", narrows=True, advanced=True)
    ] = ()
    exclude: Annotated[Sequence[str], Lines("Leave layers that match as the first input has them.", advanced=True)] = ()
    discard: Annotated[Sequence[str], Lines("Leave out layers that match. Wins over the others.", advanced=True)] = ()
    glob: Annotated[bool, Flag("Patterns use * and ? instead of being regular expressions.", advanced=True)] = False


@dataclass(kw_only=True)
class Saving(Tool):
    dtype: Annotated[str, Choice("Of computed tensors. auto follows the inputs.", ("auto", *DTYPES), advanced=True)] = (
        "auto"
    )

    def model_dtype(self, weights: Sequence[Weight]) -> torch.dtype:
        """That of the first input that is not quantised, but an fp32 input keeps its layer fp32."""
        first = min(weights, key=lambda weight: bool(weight.storage))
        return DTYPES.get(self.dtype, torch.float32 if any(w.dtype.itemsize > 2 for w in weights) else first.dtype)

    def lora_dtype(self, refs: Iterable[Ref]) -> torch.dtype:
        return DTYPES.get(self.dtype, exact_dtype(refs))


class Rules[T]:
    """Per-layer rules, each turned at once into the settings that it stands for."""

    def __init__(self, tool: "Ruled", default: T, build: Callable[[str], T]) -> None:
        self._default = default
        self._rules = []
        for line in tool.rules:
            try:
                rule = Rule.parse(line, tool.glob)
                self._rules.append((rule, build(rule.settings)))
            except ModelUtilsError as error:
                raise ModelUtilsError(f"rule '{line}': {error}") from None

    def settings(self, names: Sequence[str]) -> T:
        hits = [(rule, settings) for rule, settings in self._rules if rule.pattern.finds(names)]
        if len(hits) > 1:
            raise ModelUtilsError(f"{names[0]} is matched by two rules, '{hits[0][0].line}' and '{hits[1][0].line}'")
        return hits[0][1] if hits else self._default

    def finish(self) -> None:
        for rule, _ in self._rules:
            if not rule.pattern.used:
                raise ModelUtilsError(f"rule '{rule.line}' matches no layer that is processed; `inspect` lists them")


@dataclass(kw_only=True)
class Ruled(Selecting):
    rules: Annotated[Sequence[str], Lines("Settings per layer: '(pattern) name:value ...'.", advanced=True)] = ()

    short_names: ClassVar[Mapping[str, str]] = {}

    def overrides(self, names: Sequence[str]) -> Rules[Self]:
        """Rules that give a layer a copy of this tool, with some of these options changed."""
        return Rules(self, self, lambda text: dataclasses.replace(self, **self._parse(text, names)))

    def _parse(self, text: str, names: Sequence[str]) -> dict[str, Any]:
        return parse_settings(text, names, self.short_names)


def _aiming(description: str, target: str) -> Variant:
    return Variant(description, {"target": target, **using("conv_target", "min_rank")})


_SUMMED = _aiming("Keeps a share of the sum of the singular values up to the rank.", "share to keep (0 means 0.9)")
_RANK_RULES = Variants(
    "How each layer's rank is chosen.",
    {
        "fixed": Variant("Every layer gets the same rank."),
        "ratio": _aiming("Keeps the components that are nearly as strong as the first.", "ratio (0 means 2)"),
        "cumulative": _SUMMED,
        "frobenius": _aiming(
            "The least rank that keeps a share of each layer's change.", "share to keep (0 means 0.9)"
        ),
        "knee": Variant("Cuts where the singular values level off.", using("min_rank")),
        "cumulative-knee": Variant("Cuts where the running sum of the singular values bends.", using("min_rank")),
        "quantile": _SUMMED,
    },
)


@dataclass(kw_only=True)
class Ranking(Ruled):
    rank: Annotated[int, Number("The rank, or the largest that a rank rule may choose.", 1, MAX_RANK, True)] = 64
    rank_rule: Annotated[str, _RANK_RULES] = "fixed"
    target: Annotated[
        float, Number("The rule's ratio (0 means 2) or the share that it keeps (0 means 0.9).", 0, 1e6)
    ] = 0.0
    min_rank: Annotated[int, Number("The smallest rank that a rule may choose.", 1, MAX_RANK, True, advanced=True)] = 1
    conv_rank: Annotated[int, Number("rank, for kernels over 1x1. 0: the same.", 0, MAX_RANK, True, advanced=True)] = 0
    conv_target: Annotated[float, Number("target, for kernels over 1x1. 0: the same.", 0, 1e6, advanced=True)] = 0.0

    short_names: ClassVar = {"a": "rank", "b": "conv_rank"}

    def __post_init__(self) -> None:
        super().__post_init__()
        for target in filter(None, (self.target, self.conv_target)):
            if "target" not in self.rank_options():
                raise ModelUtilsError(f"the {self.rank_rule} rank rule takes no target; choose another --rank-rule")
            if target < 1 if self.rank_rule == "ratio" else target > 1:
                bounds = "at least 1" if self.rank_rule == "ratio" else "at most 1"
                raise ModelUtilsError(f"the target of the {self.rank_rule} rule must be {bounds}, not {target:g}")

    def rank_options(self) -> list[str]:
        return ["rank", "conv_rank", *_RANK_RULES.variants[self.rank_rule].uses]

    def truncation(self, shape: tuple[int, ...]) -> lowrank.Truncation:
        kernel = flat(shape)[1] > shape[1]
        cap = min((kernel and self.conv_rank) or self.rank, *flat(shape))
        target = (kernel and self.conv_target) or self.target or (2.0 if self.rank_rule == "ratio" else 0.9)
        return lowrank.Truncation(cap, self.rank_rule, target, self.min_rank)


_CUSTOM: dict[str, Option] = {
    "consensus_type": Choice("", ("median", "mean")),
    "alignment_method": Choice("", ("similarity", "index")),
    **dict.fromkeys(["alignment_threshold", "similarity_threshold"], Number("", -1, 1)),
    **dict.fromkeys(["power_alpha", "diversity_beta"], Number("", 0, 100)),
    "global_scale": Number("", -10, 10),
    "position_weight": Number("", 0, 1),
    **{field.name: Flag("") for field in dataclasses.fields(cwb.Config) if field.type is bool},
}


def preset_option(*families: Mapping[str, cwb.Config], of: str = "inputs") -> Variants:
    presets = {name: Variant(str(config)) for family in families for name, config in family.items()}
    return Variants(f"CWB: how the {of} are weighted.", {"default": Variant(""), **presets})


def cwb_config(family: Mapping[str, cwb.Config], preset: str, custom: str) -> cwb.Config:
    if custom.strip():
        settings = parse_settings(custom, _CUSTOM)
        return cwb.Config(**{name: checked(name, _CUSTOM[name], value) for name, value in settings.items()})
    if preset != "default" and preset not in family:
        raise ModelUtilsError(f"{preset} is a preset of another method; this one has {', '.join(family)}")
    return family.get(preset) or next(iter(family.values()))
