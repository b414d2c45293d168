"""The text that users write to choose layers: patterns, per-layer rules and `name:value` settings."""

import fnmatch
import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from modelutils.errors import ModelUtilsError

_SETTING = re.compile(r"[\s,;]*([\w-]+)\s*[:=]\s*([^\s,;]+)[\s,;]*")
_LINE_LIMIT = 4096
_MOST_REPEATS = 100_000  # `regex` unrolls a counted repeat as it compiles
_PATIENCE, _PATIENCE_PER_NAME = 2.0, 1e-4  # seconds of CPU time for one expression; a search takes a few microseconds


def lines_of(texts: Iterable[str]) -> list[str]:
    """One entry per line, without blank lines and comments."""
    lines = [line.strip() for text in texts for line in text.splitlines()]
    if any(len(line) > _LINE_LIMIT for line in lines):
        raise ModelUtilsError(f"a pattern or rule is longer than {_LINE_LIMIT} characters; write one per line")
    return [re.split(r"\s#", line)[0].rstrip() for line in lines if line and not line.startswith("#")]


class Expression:
    """A stranger's regular expression. It lets other threads run, and is given up if it backtracks without end."""

    def __init__(self, expression: str, text: str) -> None:
        self._text, self._patience = text, _PATIENCE
        try:
            re.compile(expression)  # the syntax is that of `re`, and `regex` would take some of its errors for more
            if math.prod(int(count) or 1 for count in re.findall(r"\{(\d+)", expression)) > _MOST_REPEATS:
                raise OverflowError("it repeats too often")
            self._compiled = regex.compile(expression)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise ModelUtilsError(f"{text} is not a regular expression ({error}); for wildcards use --glob") from None

    def finds(self, name: str) -> bool:
        return self._limited(self._compiled.search, name) is not None

    def replace(self, replacement: str, name: str) -> str:
        try:
            return self._limited(self._compiled.sub, replacement, name)
        except (regex.error, IndexError) as error:
            raise ModelUtilsError(f"{replacement} is not a valid replacement: {error}") from None

    def _limited(self, method: Callable[..., Any], *arguments: str) -> Any:
        start = time.thread_time()
        try:
            if self._patience <= 0:
                raise TimeoutError
            return method(*arguments, timeout=self._patience, concurrent=True)
        except TimeoutError:
            raise ModelUtilsError(
                f"the pattern {self._text} takes too long to match; avoid a repeat inside a repeat, as in (a+)+"
            ) from None
        finally:
            self._patience += _PATIENCE_PER_NAME - (time.thread_time() - start)


class Pattern:
    """A regular expression or a glob, found anywhere in a name. Its dots also find kohya's underscores."""

    def __init__(self, text: str, glob: bool = False) -> None:
        self.text = text
        self.used = False
        expression = "^" + fnmatch.translate(f"*{text}*") if glob else text
        self._dotted = Expression(expression, text)
        self._underscored = Expression(re.sub(r"\\(.)", lambda m: "_" if m[1] == "." else m[0], expression), text)

    def finds(self, names: Iterable[str]) -> bool:
        found = any(self._dotted.finds(name) or self._underscored.finds(name.replace(".", "_")) for name in names)
        self.used |= found
        return found


class Patterns:
    def __init__(self, lines: Iterable[str], glob: bool) -> None:
        self.patterns = [Pattern(line, glob) for line in lines]

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def find(self, names: Sequence[str]) -> bool:
        return sum(pattern.finds(names) for pattern in self.patterns) > 0  # every pattern must get its turn

    def unused(self) -> list[str]:
        return [pattern.text for pattern in self.patterns if not pattern.used]


def parse_settings(text: str, known: Collection[str], aliases: Mapping[str, str] | None = None) -> dict[str, str]:
    """`name:value name:value ...`, commas optional."""
    settings: dict[str, str] = {}
    position, text = 0, text.strip()
    while position < len(text):
        found = _SETTING.match(text, position)
        if not found:
            raise ModelUtilsError(f"expected name:value at '{text[position:]}' (decimals take a point)")
        name = found[1].lower().replace("-", "_")
        name = (aliases or {}).get(name, name)
        if name not in known:
            raise ModelUtilsError(f"{name} has no effect here; what does: {', '.join(known) or 'nothing'}")
        if name in settings:
            raise ModelUtilsError(f"{name} is set twice")
        settings[name], position = found[2], found.end()
    return settings


@dataclass(frozen=True)
class Rule:
    """`(pattern) name:value ...`"""

    line: str
    pattern: Pattern
    settings: str

    @staticmethod
    def parse(line: str, glob: bool) -> "Rule":
        pattern, closed, settings = line.rpartition(")")
        if not (pattern.startswith("(") and closed and pattern[1:].strip() and settings.strip()):
            raise ModelUtilsError("expected (pattern) name:value ...")
        return Rule(line, Pattern(pattern[1:].strip(), glob), settings)
