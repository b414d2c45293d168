"""Reads GGUF files. Tensors stay mapped from the file until they move to the GPU."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from comfyui_vulkan.log import log
from comfyui_vulkan.lowbit.gguf_tensor import FileTensor
from comfyui_vulkan.patches.weights import mark_as_mapped
from qlinear_op import FORMATS

_DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


class GGUFFile:
    def __init__(self, path: str | Path) -> None:
        self._path, self.name = str(path), Path(path).name
        try:
            self._reader = gguf.GGUFReader(path, "c")
        except (ValueError, IndexError, KeyError, OverflowError) as error:
            raise ValueError(f"{self.name} is not a whole GGUF file ({error}). Download it again.") from None
        if self._reader.byte_order != "I":
            raise ValueError(f"{self.name} was written for a big-endian computer. Use the ordinary file.")
        if self.get("split.count", 1) > 1:
            raise ValueError(f"{self.name} is one part of a model. Join the parts with llama-gguf-split --merge.")
        self.architecture: str = self.get("general.architecture", "")

    def get(self, key: str, default: Any = None) -> Any:
        field = self._reader.get_field(key)
        return default if field is None else field.contents()

    def texts(self) -> dict[str, str]:
        """The fields that would be metadata in a safetensors file."""
        fields = self._reader.fields.items()
        return {key: field.contents() for key, field in fields if field.types == [gguf.GGUFValueType.STRING]}

    def tensors(self) -> dict[str, Tensor]:
        kinds = Counter(tensor.tensor_type.name for tensor in self._reader.tensors)
        if foreign := sorted(kinds.keys() - _DENSE.keys() - FORMATS.keys()):
            count = sum(kinds[kind] for kind in foreign)
            log.warning("%s has %d tensors in %s, which are widened to fp16.", self.name, count, ", ".join(foreign))
        return {tensor.name: self._tensor(tensor) for tensor in self._reader.tensors}

    def _tensor(self, tensor: gguf.ReaderTensor) -> Tensor:
        # Converters reshape a tensor whose rows are no multiple of the block size, and note its real shape.
        shape = tuple(self.get(f"comfy.gguf.orig_shape.{tensor.name}") or map(int, reversed(tensor.shape)))
        if math.prod(shape) != tensor.n_elements:
            raise ValueError(f"In {self.name}, {tensor.name} has {tensor.n_elements} elements but the shape {shape}.")
        kind, data = tensor.tensor_type.name, torch.from_numpy(tensor.data)
        mark_as_mapped(self._path, [data])
        if kind in _DENSE:
            return data.view(_DENSE[kind]).view(shape)
        if kind in FORMATS and len(shape) == 2 and shape[1] % FORMATS[kind].block == 0:
            return FileTensor.of(data.view(shape[0], -1), kind, shape, torch.bfloat16)
        try:
            return torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)).half().view(shape)
        except NotImplementedError:
            raise ValueError(f"In {self.name}, {tensor.name} is in {kind}, which cannot be read.") from None
