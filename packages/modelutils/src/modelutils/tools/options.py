"""The kinds of option that a tool can declare. Each checks its values, whichever interface they came through."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelutils.patterns import lines_of


@dataclass(frozen=True)
class Option:
    help: str
    advanced: bool = field(default=False, kw_only=True)  # a node folds it away
    since: int = field(default=1, kw_only=True)  # saved workflows list values by place, so later options go last

    def check(self, value: Any) -> Any:
        """The value in its proper type. Raises ValueError with what the option takes."""
        return str(value)


class Text(Option):
    pass


class Flag(Option):
    def check(self, value: Any) -> bool:
        word = str(value).lower()
        if word not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
            raise ValueError("on or off")
        return word in ("true", "on", "yes", "1")


@dataclass(frozen=True)
class Choice(Option):
    choices: tuple[str, ...]

    def check(self, value: Any) -> str:
        def letters(word: str) -> str:
            return "".join(filter(str.isalnum, word.lower()))

        for choice in self.choices:
            if letters(choice) == letters(str(value)):
                return choice
        raise ValueError(f"one of {', '.join(self.choices)}")


@dataclass(frozen=True)
class Variant:
    description: str
    uses: Mapping[str, str] = field(default_factory=dict)  # options that not all variants use, and any special meaning


@dataclass(frozen=True, init=False)
class Variants(Choice):
    """A choice whose values are explained, and decide which other options have an effect."""

    variants: Mapping[str, Variant]

    def __init__(self, help: str, variants: Mapping[str, Variant], advanced: bool = False) -> None:
        super().__init__(help, tuple(variants), advanced=advanced)
        object.__setattr__(self, "variants", variants)

    def idle(self, choice: str) -> set[str]:
        return {name for variant in self.variants.values() for name in variant.uses} - set(self.variants[choice].uses)


def using(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "")


@dataclass(frozen=True)
class Number(Option):
    low: float
    high: float
    whole: bool = False

    def check(self, value: Any) -> Any:
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not self.low <= number <= self.high or (self.whole and not number.is_integer()):
            raise ValueError(f"a {'whole ' * self.whole}number from {self.low:g} to {self.high:.10g}")
        return int(number) if self.whole else number


class PerInput(Number):
    """One number for each input file."""

    def check(self, value: Any) -> tuple[float, ...]:
        return tuple(Number.check(self, item) for item in (value if isinstance(value, list | tuple) else [value]))


@dataclass(frozen=True)
class Lines(Option):
    narrows: bool = False  # having no entries means everything, which is not what someone who wrote comments meant

    def check(self, value: str | Iterable[str]) -> tuple[str, ...]:
        texts = [value] if isinstance(value, str) else list(value)
        if not (lines := lines_of(texts)) and self.narrows and "".join(texts).strip():
            raise ValueError("empty, or have a pattern that is not a comment")
        return tuple(lines)


@dataclass(frozen=True)
class File(Option):
    folders: tuple[str, ...] = ("",)  # where a node looks for it; "" is the node's own category

    def check(self, value: Any) -> Any:
        return Path(value)


class Files(File):
    def check(self, value: Any) -> tuple[Path, ...]:
        paths = tuple(map(Path, [value] if isinstance(value, str | Path) else value))
        if not paths:
            raise ValueError("at least one file")
        return paths
