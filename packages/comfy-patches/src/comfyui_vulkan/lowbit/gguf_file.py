"""Reads GGUF files. Tensors stay mapped from the file until they move to the GPU."""

import math
import mmap
from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from comfyui_vulkan.log import log
from comfyui_vulkan.lowbit.gguf_tensor import FileTensor
from comfyui_vulkan.mapped_files import mark_as_mapped
from qlinear_op import FORMATS
from qlinear_op.gguf_header import Entry, Header

_DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_DENSE |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}


class GGUFFile:
    def __init__(self, path: str | Path) -> None:
        self._path, self.name = str(path), Path(path).name
        try:
            with open(path, "rb") as file:
                self._contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            self._header = Header(self._contents)
        except ValueError as error:
            raise ValueError(f"{self.name} cannot be read as a GGUF file: {error}. Check the download.") from None
        if self.get("split.count", 1) > 1:
            raise ValueError(f"{self.name} is one part of a model. Join the parts with llama-gguf-split --merge.")
        self.architecture: str = self.get("general.architecture", "")

    def get(self, key: str, default: Any = None) -> Any:
        return self._header.fields.get(key, default)

    def texts(self) -> dict[str, str]:
        """The fields that would be metadata in a safetensors file."""
        return {key: value for key, value in self._header.fields.items() if isinstance(value, str)}

    def tensors(self) -> dict[str, Tensor]:
        entries = {name: entry for name, entry in self._header.entries.items() if entry.nbytes}
        markers = {name: torch.empty(entry.shape) for name, entry in self._header.entries.items() if not entry.nbytes}
        kinds = Counter(entry.kind.name for entry in entries.values())
        if foreign := sorted(kinds.keys() - _DENSE.keys() - FORMATS.keys()):
            count = sum(kinds[kind] for kind in foreign)
            log.warning("%s has %d tensors in %s, which are widened to fp16.", self.name, count, ", ".join(foreign))
        stored = [
            torch.frombuffer(self._contents, dtype=torch.uint8, count=entry.nbytes, offset=entry.start)
            for entry in entries.values()
        ]
        mark_as_mapped(self._path, stored)
        tensors = {name: self._tensor(name, entries[name], data) for name, data in zip(entries, stored, strict=True)}
        return tensors | markers

    def _tensor(self, name: str, entry: Entry, data: Tensor) -> Tensor:
        # Converters reshape a tensor whose rows are no multiple of the block size, and note its real shape.
        kind, shape = entry.kind.name, tuple(self.get(f"comfy.gguf.orig_shape.{name}", entry.shape))
        if math.prod(shape) != math.prod(entry.shape):
            raise ValueError(f"In {self.name}, {name} is stored as {entry.shape} but said to be {shape}.")
        if kind in _DENSE:
            return data.view(_DENSE[kind]).view(shape)
        if kind in FORMATS and len(shape) == 2 and shape[1] % FORMATS[kind].block == 0:
            return FileTensor.of(data.view(shape[0], -1), shape[1], (kind, shape[0]))
        try:
            values = gguf.dequantize(data.view(math.prod(entry.shape[:-1]), -1).numpy(), entry.kind)
        except NotImplementedError:
            raise ValueError(f"In {self.name}, {name} is in {kind}, which cannot be read.") from None
        return torch.from_numpy(values).to(torch.float16 if len(shape) > 1 else torch.float32).view(shape)
