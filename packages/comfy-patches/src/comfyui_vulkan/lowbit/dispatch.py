"""comfy-kitchen's quantised tensors on the device."""

from types import ModuleType
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

import qlinear_op
from comfyui_vulkan.lowbit.layers import is_ours
from comfyui_vulkan.lowbit.weights import is_transposed, packed
from comfyui_vulkan.patching import Editor


def dispatch_packed(ops: ModuleType, edit: Editor) -> None:
    """For code that hands a quantised tensor to PyTorch itself, as custom nodes do."""
    aten = torch.ops.aten
    dispatch = QuantizedTensor.__torch_dispatch__.__func__

    def __torch_dispatch__(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands: tuple[Any, Any, Any] | None = None
        if func is aten.linear.default:
            operands = (args[0], packed(args[1]), args[2] if len(args) > 2 else None)
        elif func in (aten.mm.default, aten.matmul.default):
            operands = (args[0], packed(args[1], transpose=True), None)
        elif func is aten.addmm.default and type(args[0]) is not QuantizedTensor and args[0].shape == args[2].shape[1:]:
            operands = (args[1], packed(args[2], transpose=True), args[0])
        if operands and is_ours(operands[0]):
            if operands[1] is None or kwargs:
                return QuantizedTensor._dequant_and_fallback(func, args, kwargs or {})
            return qlinear_op.linear(*operands)
        return dispatch(cls, func, types, args, kwargs)

    edit.expect(QuantizedTensor, "_dequant_and_fallback")
    edit.set(QuantizedTensor, __torch_dispatch__=classmethod(__torch_dispatch__))

    @edit.wrap(QuantizedTensor)
    def dequantize(original: Any, self: QuantizedTensor) -> Tensor:
        flipped = is_transposed(self)
        if self.device.type != "vk" or (weight := packed(self, flipped)) is None:
            return original(self)
        dense = qlinear_op.dequantize(weight, self.params.orig_dtype)
        return dense.T if flipped else dense
