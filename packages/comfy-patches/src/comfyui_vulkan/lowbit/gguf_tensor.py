"""A GGUF weight as a comfy-kitchen tensor, which ComfyUI knows how to measure, move and cast."""

import dataclasses
from typing import Any, NoReturn

import torch
from comfy_kitchen.tensor import BaseLayoutParams, QuantizedLayout, QuantizedTensor, register_layout_class
from torch import Tensor

import qlinear_op

LAYOUT = "VulkanGGUFLayout"


class GGUFLayout(QuantizedLayout):
    @dataclasses.dataclass(frozen=True)
    class Params(BaseLayoutParams):
        format: str

        def _tensor_fields(self) -> list[str]:
            return []  # the scales are inside the blocks

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("GGUF weights can be read, but not made.")

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        return qlinear_op.dequantize(qlinear_op.Packed(qdata, params.format, *params.orig_shape), params.orig_dtype)

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> NoReturn:
        raise ValueError("A model from a GGUF file cannot be saved as safetensors. Load its original instead.")


register_layout_class(LAYOUT, GGUFLayout)


class FileTensor(QuantizedTensor):
    """As it stands in a state dict. Linear layers and embeddings keep it packed; any other module gets its values."""

    @classmethod
    def of(cls, blocks: Tensor, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> "FileTensor":
        return cls(blocks, LAYOUT, GGUFLayout.Params(scale=None, orig_dtype=dtype, orig_shape=shape, format=name))

    def rows(self, order: Tensor) -> "FileTensor":
        """The same rows in another order."""
        return FileTensor(self._qdata[order], LAYOUT, self.params)

    def as_weight(self, dtype: torch.dtype) -> QuantizedTensor:
        return QuantizedTensor(self._qdata, LAYOUT, dataclasses.replace(self.params, orig_dtype=dtype))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and not isinstance(args[0], QuantizedTensor):
            return args[0].copy_(args[1].as_weight(torch.float32).dequantize())
        return super().__torch_dispatch__(func, types, args, kwargs)


def is_gguf(weight: Any) -> bool:
    return isinstance(weight, QuantizedTensor) and weight._layout_cls == LAYOUT
