"""Reads a node pack's requirements.txt, as pip would, but without its pins of what ComfyUI runs on."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

_INCLUSION = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(?P<file>.+)")
_EDITABLE = ("-e", "--editable")


@dataclass
class Requirements:
    options: list[str] = field(default_factory=list)
    """Lines that hold for every package, such as an index."""
    packages: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    overruled: list[tuple[Requirement, Version]] = field(default_factory=list)
    """Packs often pin versions that they do not need. One such line must not cost them their other packages."""


def read_requirements(path: Path, provided: Mapping[str, Version]) -> Requirements:
    """With the files that it includes. Raises OSError if one of them cannot be read."""
    found, seen = Requirements(), set()

    def read(file: Path, into: list[str]) -> None:
        seen.add(file)
        for line in _lines(file):
            if (included := _INCLUSION.fullmatch(line)) and "://" not in line:
                if (other := (file.parent / included["file"].strip("\"'")).resolve()) not in seen:
                    read(other, into if included[1] in ("-r", "--requirement") else found.constraints)
            elif line.startswith("-") and not line.startswith(_EDITABLE):
                found.options.append(line)
            elif not (overruled := _overruled(line, provided)):
                into.append(line)
            else:
                found.overruled.append(overruled)
                if overruled[0].extras and into is found.packages:
                    into.append(f"{overruled[0].name}[{','.join(sorted(overruled[0].extras))}]")

    read(path.resolve(), found.packages)
    return found


def _lines(path: Path) -> Iterator[str]:
    """Without comments, and with continued lines joined. PowerShell's `pip freeze >` writes UTF-16."""
    content = path.read_bytes()
    text = "\n".join(content.decode(json.detect_encoding(content), errors="replace").splitlines())
    joined = re.sub(r"(?m)(^|\s)#.*", r"\1", text).replace("\\\n", " ")
    return filter(None, map(str.strip, joined.splitlines()))


def _overruled(line: str, provided: Mapping[str, Version]) -> tuple[Requirement, Version] | None:
    try:
        wanted = Requirement(re.split(r"\s--", line)[0])
    except InvalidRequirement:
        return None  # a path or an address: pip's business
    version = provided.get(canonicalize_name(wanted.name))
    if version is None or (wanted.marker and not wanted.marker.evaluate()):
        return None
    return (wanted, version) if wanted.url or not wanted.specifier.contains(version, prereleases=True) else None
