"""Plans gathers and scatters: every operator that reads or writes through index tensors is one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..core.arguments import LARGEST_INDEX, Argument, Index, Read, Write
from ..core.expression import Expression
from ..core.integers import ceil_div
from ..core.kernel import BYTE_COST, Kernel, access
from ..core.plan import Plan
from ..core.source import Define
from ..core.storage import STORAGE, Arithmetic, storage
from ..core.view import Unsupported, View, stride_order
from ..reduction.reduce import SUM, Combination, accumulator

THREADS = 256
FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Pick:
    """One indexed dimension."""

    index: View
    size: int
    stride: int


@dataclass(frozen=True)
class Selection:
    """Elements of a tensor: those of `base`, each moved along the indexed dimensions. Indices broadcast to it."""

    base: View
    picks: Sequence[Pick]
    wraps: bool = False
    """A negative index counts from the end."""
    pads: bool = False
    """An index out of range is no error."""

    @classmethod
    def along(cls, source: View, indices: dict[int, View], shape: Sequence[int], pads: bool = False) -> "Selection":
        """With the source's own dimensions, of which some are indexed."""
        base = source.strided(shape, [0 if dim in indices else stride for dim, stride in enumerate(source.strides)])
        picks = [Pick(index, source.shape[dim], source.strides[dim]) for dim, index in indices.items()]
        return cls(base, picks, pads=pads)

    def permute(self, order: Sequence[int]) -> "Selection":
        picks = [replace(pick, index=pick.index.expand(self.base.shape).permute(order)) for pick in self.picks]
        return replace(self, base=self.base.permute(order), picks=picks)

    def as_words(self) -> "Selection":
        """Elements that kernels cannot compute on, as integers along a new last dimension."""
        word = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(self.base.dtype.itemsize, torch.int64)
        parts = self.base.dtype.itemsize // word.itemsize
        picks = [Pick(pick.index.unsqueeze(-1), pick.size, pick.stride * parts) for pick in self.picks]
        return replace(self, base=self.base.reinterpret(word), picks=picks if parts > 1 else self.picks)

    def describe(self, plan: Plan) -> tuple[dict[str, Argument], dict[str, Define]]:
        """What picks.glsl needs."""
        base = self.base
        if max(base.count, base.extent + sum((pick.size - 1) * pick.stride for pick in self.picks)) > LARGEST_INDEX:
            raise Unsupported("a tensor passes 2^31 elements")
        arguments: dict[str, Argument] = {"count": base.count, "base": Index.of(base.shape, base.strides)}
        for n, pick in enumerate(self.picks):
            arguments |= {f"index{n}": Read(pick.index), f"size{n}": pick.size, f"stride{n}": pick.stride}
        return arguments | ({} if self.pads else {"fault": plan.fault}), {
            "PICKS": " ".join(f"PICK({n})" for n in range(len(self.picks))),
            "WRAPS": self.wraps,
            "PADS": self.pads,
            "SIZE": base.dtype.itemsize,
            "DECODE": f"decode_{storage(base.dtype).name}",
        }


def gather(plan: Plan, out: View, selection: Selection) -> View:
    """Threads follow the order in which `out` is stored."""
    if not out.count:
        return out
    if out.dtype not in STORAGE:
        words = selection.as_words()
        gather(plan, out.reinterpret(words.base.dtype), words)
        return out
    order = stride_order(out.strides)
    selection = selection.permute(order)
    base, size = selection.base, out.dtype.itemsize

    def fits(width: int) -> bool:
        aligned = min(width, 16 // size)
        shared = all(access(pick.index, width) == "REPEATED" and pick.stride % aligned == 0 for pick in selection.picks)
        return shared and access(base, width) == "ADJACENT"

    width = next(filter(fits, (8, 4) if size <= 2 else (4,)), 1)
    arguments, defines = selection.describe(plan)
    kernel = Kernel(
        FOLDER / "gather.comp",
        kind="indexing",
        label=f"gather {out.count}",
        groups=ceil_div(out.count, THREADS * width),
        cost=2 * BYTE_COST * out.count * size,
        arguments={"source": base, **arguments},
        defines=defines,
        width=width,
        result=storage(out.dtype).arithmetic,
    )
    plan.launch(kernel, out.permute(order))
    return out


def scatter(plan: Plan, selection: Selection, values: View, combination: Combination | None = None) -> None:
    """Where indices repeat, the order in which values arrive is not fixed."""
    dtype, count = values.dtype, selection.base.count
    if not count:
        return None
    if combination and dtype.itemsize > 4 and (dtype, combination) != (torch.int64, SUM):
        raise Unsupported(f"no atomic operations on {dtype}")
    values = values.expand(selection.base.shape)
    if dtype not in STORAGE and not combination:
        words = selection.as_words()
        return scatter(plan, words, values.reinterpret(words.base.dtype))
    arguments, defines = selection.permute(range(values.rank)).describe(plan)
    if combination:
        stored = storage(dtype)
        defines |= combination.defines(accumulator(dtype))
        defines["ENCODE(x)"] = f"encode_{stored.name}(to_{stored.arithmetic.value}(x))"
    arguments |= {"values": Read(values), "target": Write(selection.base.strided((), ()))}
    cost = (16 if combination else 2) * BYTE_COST * count * dtype.itemsize
    groups = ceil_div(count, THREADS)
    return plan.launch(
        Kernel(FOLDER / "scatter.comp", "indexing", f"scatter {count}", groups, cost, arguments, defines)
    )


def number(plan: Plan, out: View, value: Expression | None = None) -> View:
    """Fills `out` with each element's row-major position, or with a formula in which that is the integer Result."""
    kernel = Kernel(
        FOLDER / "positions.comp",
        kind="elementwise",
        label=f"positions {out.count}",
        groups=ceil_div(out.count, THREADS),
        cost=BYTE_COST * out.count * out.dtype.itemsize,
        arguments={"count": out.count},
        result=Arithmetic.INT,
    )
    plan.launch(kernel, out, value)
    return out


def positions(plan: Plan, count: int) -> View:
    return number(plan, plan.empty((count,), torch.int32))


def along(vector: View, dim: int, rank: int) -> View:
    """A vector as one dimension of a view that broadcasts along the others."""
    assert vector.rank == 1
    shape = [vector.count if other == dim else 1 for other in range(rank)]
    return vector.strided(shape, [vector.strides[0] * (other == dim) for other in range(rank)])
