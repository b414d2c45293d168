"""A tensor as a planner sees it: where its elements lie, without its data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

Shape = tuple[int, ...]


class Unsupported(Exception):
    """No kernel handles these arguments. The message is the reason, as the statistics will count it."""


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, for dimensions nested in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def stride_order(strides: Sequence[int]) -> Shape:
    """Dimensions from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def channels_last_order(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def collapse(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs, innermost first, that visit the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size != 1:
            axes.append((size, stride))
    return axes or [(1, 1)]


class Transposition(NamedTuple):
    """Memory that PyTorch takes for [..., channels, positions] but that is stored as [..., positions, channels].

    Convolutions want channels last, and callers expect the strides that PyTorch promises. This gives both.
    """

    channels: int
    positions: int
    itemsize: int

    def locate(self, shape: Shape, strides: Shape, offset: int) -> tuple[Shape, int] | None:
        """A view's strides and offset as stored, unless it crosses the transposed dimensions."""
        channels, positions = self.channels, self.positions
        outer, within = divmod(offset, channels * positions)
        channel, position = divmod(within, positions)
        stored_offset = (outer * positions + position) * channels + channel
        stored = []
        for size, stride in zip(shape, strides, strict=True):
            if stride % (channels * positions) == 0:
                stored.append(stride)
            elif stride % positions == 0:
                stored.append(stride // positions)
                channel += (size - 1) * stored[-1]
            else:
                stored.append(stride * channels)
                position += (size - 1) * stride
        return (tuple(stored), stored_offset) if channel < channels and position < positions else None


@dataclass(frozen=True)
class View:
    """Strides and offset count elements as they are stored, from a base that is a multiple of 16 bytes."""

    slot: int
    """Which of the plan's buffers it lies in."""
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    apparent: Shape | None = None
    """The strides that PyTorch sees, where a Transposition makes them differ."""
    whole: bool = False
    """An argument that covers all of a plainly stored block, which could therefore be rearranged in place."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """One more than the largest offset of an element from the first."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> Shape:
        """How its dimensions nest, as PyTorch sees them."""
        return stride_order(self.apparent or self.strides)

    @property
    def appears_channels_last(self) -> bool:
        """Whether PyTorch would give the results of image operators channels-last strides."""
        spread = [dim for dim in self.order if self.shape[dim] > 1]
        wanted = [dim for dim in channels_last_order(self.rank) if dim in spread]
        return self.rank in (4, 5) and 0 not in self.strides and spread == wanted != sorted(spread)

    @property
    def contiguous(self) -> bool:
        return collapse(self.shape, self.strides) == [(self.count, 1)]

    def dim(self, dim: int) -> int:
        """A dimension counted from the front."""
        if not -max(self.rank, 1) <= dim < max(self.rank, 1):
            raise Unsupported("dimension out of range")
        return dim % max(self.rank, 1)

    def strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.slot, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def permute(self, order: Sequence[int]) -> "View":
        return self.strided([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def move(self, source: int, target: int) -> "View":
        order = list(range(self.rank))
        order.insert(target % self.rank, order.pop(source))
        return self.permute(order)

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.strided(shape, strides, start * self.strides[dim])

    def select(self, dim: int, index: int) -> "View":
        moved = self.move(dim, 0)
        return moved.strided(moved.shape[1:], moved.strides[1:], index * moved.strides[0])

    def split(self, dim: int, *sizes: int) -> "View":
        """One dimension as several."""
        dim %= self.rank
        strides = [self.strides[dim] * step for step in dense_strides(sizes)]
        return self.strided(
            (*self.shape[:dim], *sizes, *self.shape[dim + 1 :]),
            (*self.strides[:dim], *strides, *self.strides[dim + 1 :]),
        )

    def unsqueeze(self, dim: int) -> "View":
        dim %= self.rank + 1
        return self.strided((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))

    def expand(self, shape: Sequence[int]) -> "View":
        added = len(shape) - self.rank
        if added < 0 or any(size not in (1, wanted) for size, wanted in zip(self.shape, shape[added:], strict=True)):
            raise Unsupported("shapes do not broadcast")
        return self.strided(
            shape, [0] * added + [stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        )

    def reinterpret(self, dtype: torch.dtype) -> "View":
        """The same bytes as a type that is no wider. A narrower one adds a last dimension."""
        parts = self.dtype.itemsize // dtype.itemsize
        if parts == 1:
            return replace(self, dtype=dtype)
        strides = (*(stride * parts for stride in self.strides), 1)
        return View(self.slot, dtype, (*self.shape, parts), strides, self.offset * parts)
