"""Checks a safetensors header against its file.

unifiedefficientloader trusts the header: it reads a truncated file as zeros, and takes the first eight bytes of a
web page for the size of an allocation. Nothing reaches it without passing here.
"""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from unifiedefficientloader.tensor_utils import st_shape_to_torch_shape, st_to_torch_dtype

from modelutils.errors import ModelUtilsError

HEADER_LIMIT = 100_000_000  # the format's own
METADATA = "__metadata__"

_PICKLE = "a pickle checkpoint, which can run code when opened; convert it to safetensors first"
_IMPOSTORS = {
    rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]": "an HTML page, not a model; download it again, signed in if the site asks",
    rb"version https://git-lfs": "a Git LFS pointer, not a model; fetch the real file with `git lfs pull`",
    rb"PK\x03\x04|\x80[\x02-\x05]": _PICKLE,
}


class Spec(NamedTuple):
    """What a header says of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def check_header(path: Path) -> None:
    """Raises unless the header is well formed and its tensors tile the rest of the file exactly."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        length = int.from_bytes(start[:8], "little")
        if size < 10 or length > min(HEADER_LIMIT, size - 8) or not start[8:].lstrip().startswith(b"{"):
            raise ModelUtilsError(f"{path} {_diagnose(start, length, size)}")
        file.seek(8)
        text = file.read(length)
    try:
        expected = 8 + length + _data_size(json.loads(text.decode(), object_pairs_hook=_unique))
    except (ValueError, RecursionError) as error:
        raise ModelUtilsError(f"{path} has a corrupt header: {error}") from None
    if size != expected:
        fault = "truncated" if size < expected else "corrupt"
        raise ModelUtilsError(f"{path} is {fault}: it has {size} bytes and should have {expected}; download it again")


def _diagnose(start: bytes, length: int, size: int) -> str:
    if size == 0:
        return "is empty; download it again"
    if start[8:10] != b'{"':
        for signature, what in _IMPOSTORS.items():
            if re.match(signature, start):
                return f"is {what}"
    if start[8:9] != b"{":
        return "is not a safetensors file"
    if length > HEADER_LIMIT:
        return f"declares a header of {length} bytes, over the limit of 100 MB"
    return "is truncated inside its header; download it again"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"{key} appears twice")
        key.encode()  # JSON admits lone surrogates; safetensors does not
        entries[key] = value
    return entries


def _counts(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int and 0 <= item < 2**48 for item in value)


def _span(key: str, entry: object) -> tuple[int, int]:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [begin, end]} if _counts(shape) and len(shape) <= 32:
            size = math.prod(st_shape_to_torch_shape(shape, code)) * st_to_torch_dtype(code).itemsize
            if not _counts([begin, end]) or end - begin != size:
                raise ValueError(f"the offsets of {key} do not fit its shape and dtype")
            return begin, end
    raise ValueError(f"{key} lacks a valid dtype, shape or offsets")


def _data_size(header: dict[str, Any]) -> int:
    metadata = header.pop(METADATA, None)
    if metadata is not None:
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not a table of strings")
        "".join(metadata.values()).encode()
    position = 0
    for (begin, end), key in sorted((_span(key, entry), key) for key, entry in header.items()):
        if begin != position:
            raise ValueError(f"{key} overlaps another tensor or follows a gap")
        position = end
    return position
