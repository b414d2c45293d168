"""fp32 arithmetic on tensors of any size and dtype, without temporaries of their size."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_CPU_SLAB = max(1 << 18, torch.get_num_threads() << 16)  # elements: a few of these stay in the cores' caches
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

    def to(self, device: torch.device) -> "LowRank":
        return LowRank(self.up.to(device), self.down.to(device))


Matrix = Tensor | LowRank


def dense(matrix: Matrix) -> Tensor:
    return matrix[:] if isinstance(matrix, LowRank) else matrix


def row_runs(tensor: Matrix) -> Iterator[slice]:
    step = max(1, (_CPU_SLAB if tensor.device.type == "cpu" else _GPU_SLAB) // math.prod(tensor.shape[1:]))
    return (slice(start, start + step) for start in range(0, tensor.shape[0], step))


def slabs(*tensors: Matrix) -> Iterator[list[Tensor]]:
    """Matching runs of whole rows, in fp32. A vector or scalar is one slab."""
    shape = tensors[0].shape
    if len(shape) < 2 or math.prod(shape) == 0:
        yield [dense(tensor).float() for tensor in tensors]
        return
    for rows in row_runs(tensors[0]):
        yield [tensor[rows].float() for tensor in tensors]


def slabwise(
    function: Callable[..., Tensor], *tensors: Matrix, dtype: torch.dtype = torch.float32, into: Tensor | None = None
) -> Tensor:
    """`function(*tensors)` for a function that treats rows independently and keeps their shape.

    `into`, which may be one of the tensors, is overwritten if it can hold the result. New memory is slow to fill.
    """
    result, start = None, 0
    for parts in slabs(*tensors):
        slab = function(*parts)
        if slab.shape == tensors[0].shape:
            return slab.to(dtype)
        if result is None:
            result = slab.new_empty(tensors[0].shape, dtype=dtype) if into is None or into.dtype != dtype else into
        result[start : start + len(slab)] = slab
        start += len(slab)
    assert result is not None
    return result


def totals(function: Callable[..., Sequence[Tensor]], *tensors: Matrix) -> list[float]:
    """The sum of each thing that `function` gives, in double precision between slabs. Waits for a GPU only once."""
    sums = [torch.stack([value.sum() for value in function(*parts)]) for parts in slabs(*tensors)]
    return torch.stack(sums).cpu().double().sum(0).tolist()


def total(function: Callable[..., Tensor], *tensors: Matrix) -> float:
    return totals(lambda *parts: [function(*parts)], *tensors)[0]


def energy(tensor: Matrix) -> float:
    """The squared Frobenius norm."""
    return total(torch.square, tensor)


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
