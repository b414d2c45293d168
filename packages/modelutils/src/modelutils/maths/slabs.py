"""fp32 arithmetic on tensors of any size and dtype, without temporaries of their size."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_CPU_SLAB = 1 << 18  # elements: a few of these stay in the cache
_GPU_SLAB = 1 << 24  # enough to hide the cost of a launch
_FP16 = torch.finfo(torch.float16)


@dataclass(frozen=True)
class LowRank:
    """The matrix `up @ down`. Indexing it by rows computes just those, so it can stand in for a tensor here."""

    up: Tensor
    down: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    @property
    def device(self) -> torch.device:
        return self.up.device

    def __getitem__(self, rows: slice) -> Tensor:
        return self.up[rows] @ self.down


Matrix = Tensor | LowRank


def dense(matrix: Matrix) -> Tensor:
    return matrix[:] if isinstance(matrix, LowRank) else matrix


def slabs(*tensors: Matrix) -> Iterator[list[Tensor]]:
    """Matching runs of whole rows, in fp32. A vector or scalar is one slab."""
    shape = tensors[0].shape
    if len(shape) < 2 or math.prod(shape) == 0:
        yield [dense(tensor).float() for tensor in tensors]
        return
    step = max(1, (_CPU_SLAB if tensors[0].device.type == "cpu" else _GPU_SLAB) // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        yield [tensor[start : start + step].float() for tensor in tensors]


def slabwise(function: Callable[..., Tensor], *tensors: Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
    """`function(*tensors)` for a function that treats rows independently and keeps their shape."""
    result = torch.empty(tensors[0].shape, dtype=dtype, device=tensors[0].device)
    start = 0
    for parts in slabs(*tensors):
        slab = narrow(function(*parts), dtype)
        if slab.shape == result.shape:
            return slab
        result[start : start + len(slab)] = slab
        start += len(slab)
    return result


def total(function: Callable[..., Tensor], *tensors: Matrix) -> float:
    """The sum of all that `function` gives, accumulated in double precision between slabs."""
    return sum(function(*parts).sum().item() for parts in slabs(*tensors))


def energy(tensor: Matrix) -> float:
    """The squared Frobenius norm."""
    return total(torch.square, tensor)


def narrow(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that refuses to turn finite values into infinities."""
    if dtype == torch.float16 and tensor.dtype != dtype and tensor.numel():
        size = torch.maximum(tensor.amax(), -tensor.amin()).item()
        if not size <= _FP16.max and (tensor.to(dtype).isinf() & tensor.isfinite()).any():
            raise OverflowError("the values are too large for fp16; choose --dtype bf16 or fp32")
    return tensor.to(dtype)


def underflows(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether typical values lie so deep in fp16's subnormal range that a cast would lose over 0.1% of them."""
    if dtype != torch.float16 or tensor.dtype == dtype:
        return False
    return 0 < energy(tensor) < tensor.numel() * (_FP16.smallest_normal / 4) ** 2


def fit(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Crops or zero-pads the end of each axis."""
    if tensor.shape == shape:
        return tensor
    return torch.nn.functional.pad(
        tensor, [n for axis in range(-1, -1 - len(shape), -1) for n in (0, shape[axis] - tensor.shape[axis])]
    )
