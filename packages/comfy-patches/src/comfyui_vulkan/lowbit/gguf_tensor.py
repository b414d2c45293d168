"""A GGUF weight as a comfy-kitchen tensor, which ComfyUI knows how to measure, move and cast."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from comfy_kitchen.tensor import (
    BaseLayoutParams,
    QuantizedLayout,
    QuantizedTensor,
    register_layout_class,
    register_layout_op,
)
from torch import Tensor

import qlinear_op
from qlinear_op import FORMATS, Packed

LAYOUT = "VulkanGGUFLayout"
aten = torch.ops.aten

Encoding = str | torch.dtype
"""One of qlinear_op's formats, or the dtype of rows that are not packed."""


class GGUFLayout(QuantizedLayout):
    @dataclasses.dataclass(frozen=True)
    class Params(BaseLayoutParams):
        sections: tuple[tuple[Encoding, int], ...]
        """How many rows are in which encoding. A fused projection may have q and k in one, and v in another."""

        def _tensor_fields(self) -> list[str]:
            return []  # the scales are inside the blocks

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("GGUF weights can be read, but not made.")

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        parts = [qlinear_op.dequantize(section, params.orig_dtype) for section in sections(qdata, params)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> NoReturn:
        raise ValueError("A model from a GGUF file cannot be saved as safetensors. Load its original instead.")


register_layout_class(LAYOUT, GGUFLayout)


def sections(data: Tensor, params: Any) -> list[Packed[Tensor]]:
    """The weight from top to bottom. The data of one section is [rows, bytes], and that of several is flat."""
    depth = params.orig_shape[1]
    if len(params.sections) == 1:
        return [Packed(data, params.sections[0][0], params.orig_shape[0], depth)]
    found, start = [], 0
    for encoding, rows in params.sections:
        if isinstance(encoding, str):
            name, dtype, width = encoding, torch.uint8, depth // FORMATS[encoding].block * FORMATS[encoding].block_bytes
        else:
            name, dtype, width = "plain", encoding, depth
        end = start + rows * width * dtype.itemsize
        found.append(Packed(data[start:end].view(dtype).view(rows, width), name, rows, depth))
        start = end
    return found


def looked_up(table: Packed[Tensor], indices: Tensor, dtype: torch.dtype) -> Tensor:
    """An embedding. Only the rows that are asked for are moved to the indices' device and decoded."""
    rows = qlinear_op.select_rows(table, indices.flatten().to(table.data.device))
    return qlinear_op.dequantize(qlinear_op.moved(rows, indices.device), dtype).view(*indices.shape, table.depth)


@register_layout_op(aten.embedding.default, GGUFLayout)
def _embedding(weight: QuantizedTensor, args: Any, kwargs: Any) -> Tensor:
    table, *more = sections(weight._qdata, weight.params)
    return aten.embedding(weight.dequantize(), *args[1:]) if more else looked_up(table, args[1], weight.dtype)


class FileTensor(QuantizedTensor):
    """As it stands in a state dict, where ComfyUI may still cut it into rows. Any other operator gets its values."""

    @classmethod
    def of(cls, data: Tensor, depth: int, *sections: tuple[Encoding, int]) -> "FileTensor":
        shape = (sum(rows for _, rows in sections), depth)
        params = GGUFLayout.Params(scale=None, orig_dtype=torch.bfloat16, orig_shape=shape, sections=sections)
        return cls(data, LAYOUT, params)

    def rows(self, order: Tensor) -> "FileTensor":
        """The same rows in another order."""
        return FileTensor(self._qdata[order], LAYOUT, self.params)

    def as_weight(self, dtype: torch.dtype) -> QuantizedTensor:
        return QuantizedTensor(self._qdata, LAYOUT, dataclasses.replace(self.params, orig_dtype=dtype))

    def dequantize(self) -> Tensor:
        """In fp32, as the model's dtype is not known yet."""
        return self.as_weight(torch.float32).dequantize()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.copy_.default and not isinstance(args[0], QuantizedTensor):
            return args[0].copy_(args[1].dequantize())
        if func is aten.slice.Tensor and args[1:2] == (0,) and len(args[0].params.sections) == 1:
            data = func(args[0]._qdata, *args[1:], **kwargs or {})
            return cls.of(data, args[0].shape[1], (args[0].params.sections[0][0], len(data)))
        return super().__torch_dispatch__(func, types, args, kwargs)


def stacked(matrices: Sequence[Tensor]) -> Tensor:
    """As torch.cat of a file's matrices, but what is packed stays so."""
    if len(matrices) == 1:
        return matrices[0]
    if not any(isinstance(matrix, FileTensor) for matrix in matrices):
        return torch.cat(list(matrices))
    encodings = [each.params.sections[0][0] if isinstance(each, FileTensor) else each.dtype for each in matrices]
    runs = itertools.groupby(zip(encodings, matrices, strict=True), lambda pair: pair[0])
    listed = [(encoding, sum(len(matrix) for _, matrix in run)) for encoding, run in runs]
    data = torch.cat([getattr(matrix, "_qdata", matrix).flatten().view(torch.uint8) for matrix in matrices])
    return FileTensor.of(data if len(listed) > 1 else data.view(listed[0][1], -1), matrices[0].shape[1], *listed)


def is_gguf(weight: Any) -> bool:
    return isinstance(weight, QuantizedTensor) and weight._layout_cls == LAYOUT
