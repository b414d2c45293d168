"""Reads and writes GGUF files a tensor at a time. The gguf package takes a while to import, and so does this module."""

import math
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import gguf
import numpy as np
import torch
from torch import Tensor

from modelutils.errors import ModelUtilsError
from modelutils.storage.header import Spec
from qlinear_op import gguf_names
from qlinear_op.gguf_header import Header

_DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_DENSE |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_SHAPE = "comfy.gguf.orig_shape."  # before a tensor's name: its shape, if it is stored in another
_OWN_FIELDS = ("general.", "split.", "tokenizer.", _SHAPE)  # which are no metadata of the model
_MOST_AXES = 4


class GGUFFile:
    """A tensor in blocks appears as a matrix of bytes, and `blocks` has its type and true shape.

    A text encoder appears as it was before llama.cpp converted it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                header = Header(contents)
        except (ValueError, RecursionError) as error:
            raise ModelUtilsError(f"{path} cannot be read as a GGUF file: {error}; download it again") from None
        fields, self._entries = header.fields, header.entries
        if not self._entries:
            raise ModelUtilsError(f"{path} is a GGUF file without tensors")
        if fields.get("split.count", 1) != 1:
            raise ModelUtilsError(f"{path} is one part of a model; join the parts with llama-gguf-split")
        self._fields, self._architecture = fields, str(fields.get("general.architecture"))
        self._is_text = self._architecture in gguf_names.ARCHITECTURES
        if "token_embd.weight" in self._entries and not self._is_text:
            raise ModelUtilsError(f"{path} is a language model of the kind {self._architecture}, which cannot be read")
        names = {key: key for key in self._entries}
        if self._is_text:
            names = gguf_names.original_names(self._architecture, self._entries)
        self._stored = {name: key for key, name in names.items()}
        self.metadata = {
            name: value for name, value in fields.items() if isinstance(value, str) and not name.startswith(_OWN_FIELDS)
        }
        self.specs: dict[str, Spec] = {}
        self.blocks: dict[str, tuple[str, tuple[int, ...]]] = {}
        for key, stored in self._stored.items():
            entry = self._entries[stored]
            shape = fields.get(_SHAPE + stored, list(entry.shape))
            sound = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
            if not sound or math.prod(shape) != math.prod(entry.shape):
                raise ModelUtilsError(f"{path} is corrupt: {key} is stored as {entry.shape} but said to be {shape}")
            if entry.kind.name in _DENSE:
                self.specs[key] = Spec(_DENSE[entry.kind.name], tuple(shape))
            else:
                rows = math.prod(entry.shape[:-1])
                self.specs[key] = Spec(torch.uint8, (rows, entry.nbytes // max(rows, 1)))
                self.blocks[key] = entry.kind.name, tuple(shape)

    def read(self, keys: Sequence[str], into: list[Tensor], pin: bool) -> None:
        with self._path.open("rb") as file:
            for key in keys:
                data = torch.empty(self.specs[key].nbytes, dtype=torch.uint8, pin_memory=pin)
                file.seek(self._entries[self._stored[key]].start)
                file.readinto(data.numpy().data)
                tensor = data.view(self.specs[key].dtype).view(self.specs[key].shape)
                into.append(self._restored(self._stored[key], tensor) if self._is_text else tensor)

    def _restored(self, key: str, tensor: Tensor) -> Tensor:
        if gguf_names.has_one_added(self._architecture, key):
            return tensor - 1
        try:
            order = gguf_names.row_order(self._architecture, key, len(tensor), self._fields.get)
        except (TypeError, RuntimeError):
            raise ModelUtilsError(f"{self._path} is corrupt: its number of heads does not fit {key}") from None
        return tensor if order is None else tensor[order]

    def release(self, key: str) -> None:
        pass

    def close(self) -> None:
        pass


class GGUFWriter:
    """Takes the tensors in the order of `specs`. Those of bytes are matrices in the block type that `blocks` names."""

    def __init__(
        self,
        path: Path,
        metadata: Mapping[str, str],
        specs: Mapping[str, Spec],
        architecture: str,
        blocks: Mapping[str, str],
    ) -> None:
        self._file = file = gguf.GGUFWriter(path, architecture)
        file.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for name, value in metadata.items():
            if not name.startswith(_OWN_FIELDS):
                file.add_string(name, value)
        dense = {dtype: name for name, dtype in _DENSE.items()}
        for key, spec in specs.items():
            shape = spec.shape or (1,)
            if len(shape) > _MOST_AXES:
                file.add_array(_SHAPE + key, shape)
                shape = (shape[0], math.prod(shape[1:]))
            kind = gguf.GGMLQuantizationType[blocks.get(key) or dense[spec.dtype]]
            # Told that the data are bytes, the writer takes `shape` for that of the blocks.
            file.add_tensor_info(key, shape, np.dtype(np.uint8 if key in blocks else np.float32), spec.nbytes, kind)

    def __enter__(self) -> Self:
        try:
            self._file.write_header_to_file()
            self._file.write_kv_data_to_file()
            self._file.write_ti_data_to_file()
        except BaseException:
            self._file.close()
            raise
        return self

    def submit(self, tensors: Mapping[str, Tensor]) -> None:
        for tensor in tensors.values():
            self._file.write_tensor_data(tensor.reshape(-1).view(torch.uint8).numpy())

    def __exit__(self, *failure: object) -> None:
        self._file.close()
