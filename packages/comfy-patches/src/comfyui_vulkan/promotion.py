"""Lets a model compute in a wider type beside layers that a node holds in fp16, as IPAdapter and AnimateDiff do."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The functions that refuse operands of different types.
_STRICT = {
    *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *("layer_norm", "group_norm", "batch_norm", "instance_norm", "rms_norm", "prelu", "lerp", "grid_sample"),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "tensordot"),
}
_WIDTHS = (torch.float16, torch.bfloat16, torch.float32)


class Promotion(TorchFunctionMode):
    """Gives those functions their fp16 operands in `dtype`, or all their operands in fp32 if one of them is."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) not in _STRICT or "out" in kwargs:
            return func(*args, **kwargs)
        found = {value.dtype for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}
        promote = functools.partial(_promoted, torch.float32 if torch.float32 in found else self._dtype)
        return func(*map(promote, args), **{name: promote(value) for name, value in kwargs.items()})


def _promoted(dtype: torch.dtype, value: Any) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.dtype in _WIDTHS else value
