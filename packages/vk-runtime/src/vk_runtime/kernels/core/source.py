"""Joins a kernel's GLSL files and definitions into one text."""

import functools
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from ...driver.adapter import Adapter
from .storage import e4m3_overflow

Define = str | int | Path
"""A path names a file that the kernel brings in with `#include NAME`.

`#include NAME as x` also turns each OWN(name) in it into x_name, so that a file can be included more than once.
"""

_INCLUDE = re.compile(r'^[ \t]*#include (?:"(.+)"|(\w+))(?: as (\w+))?$', re.MULTILINE)
_PRELUDE = Path(__file__).with_name("prelude.glsl")


@functools.cache
def _expand(file: Path, named: tuple[tuple[str, Path], ...], prefix: str | None = None) -> str:
    def included(match: re.Match[str]) -> str:
        target = file.parent / match[1] if match[1] else dict(named).get(match[2])
        return _expand(target, named, match[3] or prefix) if target else ""

    text = file.read_text(encoding="utf-8")
    return _INCLUDE.sub(included, re.sub(r"\bOWN\((\w*)\)", rf"{prefix}_\1", text) if prefix else text)


def assemble(file: Path, defines: Mapping[str, Define], adapter: Adapter) -> str:
    """The definitions, the prelude and the kernel."""
    everything: dict[str, Define] = {
        "FP16_ARITHMETIC": adapter.fp16_arithmetic,
        "FP16_ROUNDING": adapter.fp16_rounding,
        "FP16_SUBNORMALS": adapter.fp16_subnormals,
        "KEEPS_NON_FINITE": adapter.keeps_non_finite,
        "SLOW_INTEGER_CONVERSION": adapter.slow_integer_conversion,
        "FLOAT64": adapter.float64,
        "USES_DOUBLE": any("f64" in str(value) or "Double" in str(value) for value in defines.values()),
        "E4M3_OVERFLOW": e4m3_overflow(),
        **defines,
    }
    named = tuple((name, value) for name, value in everything.items() if isinstance(value, Path))
    lines = [
        f"#define {name} {int(value) if isinstance(value, bool) else value}"
        for name, value in everything.items()
        if not isinstance(value, Path)
    ]
    # Thousands of steps keep their text, and most have it in common.
    return sys.intern("\n".join(["#version 460", *lines, _expand(_PRELUDE, named), _expand(file, named)]))
