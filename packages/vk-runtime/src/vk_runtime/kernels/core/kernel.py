"""A kernel as its planner describes it, and the step that this becomes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...driver.adapter import Adapter
from ...driver.launch import Code, Step
from ...driver.programs import Shader
from .arguments import Address, Argument, Constant, Index, Packer, Read, Write
from .expression import Expression, Formula, Load, Result, Scalar, convert, rounded, substitute, walk
from .integers import ceil_div
from .source import Define, assemble
from .storage import NATURAL_DTYPE, STORAGE, Arithmetic, storage
from .view import Unsupported, View

MOST_SLOTS = 14  # what 128 bytes of push constants hold
BYTE_COST = 20.0
"""Moving a byte takes about as long as this many fp32 operations, on old cards and new."""
LAUNCH_COST = 1e6
"""One more launch takes about as long as this many on each compute unit."""
_MOST_NODES = 96
_POINTWISE = Path(__file__).with_name("pointwise.comp")


@dataclass(frozen=True)
class Kernel:
    file: Path
    kind: str
    """The heading under which it is counted, and by which it is switched off."""
    label: str
    groups: int
    cost: float
    arguments: Mapping[str, Argument]
    defines: Mapping[str, Define] = field(default_factory=dict)
    threads: int = 256
    width: int = 1
    """How many consecutive elements it reads or stores at once. Their first position is a multiple of this."""
    result: Arithmetic = Arithmetic.FLOAT
    subgroup_size: int | None = None
    partial: bool = False
    """It writes only some of its output's elements."""


@dataclass(frozen=True)
class Epilogue:
    """What becomes of each value that a kernel computes. Positions count `out` in row-major order."""

    out: View
    value: Expression

    @property
    def loads(self) -> list[View]:
        return [node.view for node in walk(self.value) if isinstance(node, Load)]


def _index(view: View) -> Index:
    return Index.of(view.shape, view.strides)


def access(view: View, width: int) -> str:
    """How `width` consecutive positions lie in memory, as access.glsl names it."""
    (size, stride), *outer = _index(view).axes
    aligned = min(width, 16 // view.dtype.itemsize)
    if width == 1 or size % width or stride > 1:
        return "SCATTERED"
    if stride == 0:
        return "REPEATED"
    return "SCATTERED" if any(step % aligned for step in (view.offset, *(step for _, step in outer))) else "ADJACENT"


def _pointwise_kernel(epilogue: Epilogue) -> Kernel:
    views, count = [epilogue.out, *epilogue.loads], epilogue.out.count
    stored = [view.dtype.itemsize for view in views if view.extent * 2 > count]
    widest = 8 if max(stored, default=4) <= 2 else 4
    width = next(width for width in (widest, 4, 2, 1) if width == 1 or access(epilogue.out, width) == "ADJACENT")
    threads = 256
    is_copy = isinstance(epilogue.value, Load) and epilogue.value.view.dtype == epilogue.out.dtype
    return Kernel(
        _POINTWISE,
        kind="copy" if is_copy else "elementwise",
        label=f"{'copy' if is_copy else 'elementwise'} {count}",
        groups=ceil_div(count, threads * width),
        cost=BYTE_COST * count * sum(stored),
        arguments={"count": count},
        threads=threads,
        width=width,
    )


class KernelStep(Step):
    """A kernel with its epilogue, or an epilogue alone. Their views and scalars name the step's own slots, one each."""

    def __init__(
        self, adapter: Adapter, kernel: Kernel | None, epilogue: Epilogue | None, slots: int, writes: int
    ) -> None:
        self._adapter, self._epilogue = adapter, epilogue
        self.pointwise = kernel is None
        if kernel is None:
            assert epilogue is not None
            kernel = _pointwise_kernel(epilogue)
        self._kernel = kernel
        self.kind, self.label, self.groups, self.cost = kernel.kind, kernel.label, kernel.groups, kernel.cost
        self.slots, self.writes = slots, writes
        self.producer = epilogue is not None and writes == 1 and not kernel.partial
        self._fusions: dict[tuple[Step, tuple[int, ...]], tuple[Step, Sequence[int]] | None] = {}

    def fuse(self, consumer: Step, slots: tuple[int, ...]) -> tuple[Step, Sequence[int]] | None:
        try:
            return self._fusions[consumer, slots]
        except KeyError:
            assert isinstance(consumer, KernelStep)
            try:
                fusion = self._fuse(consumer, slots)
            except Unsupported:
                fusion = None
            if len(self._fusions) >= 64:  # its consumers may be long gone
                self._fusions.clear()
            self._fusions[consumer, slots] = fusion
            return fusion

    def _fuse(self, consumer: "KernelStep", slots: tuple[int, ...]) -> tuple[Step, Sequence[int]] | None:
        assert self._epilogue is not None and consumer._epilogue is not None
        ours, theirs = self._epilogue, consumer._epilogue
        for view in (theirs.out, *theirs.loads):
            if view.slot in slots and (view.dtype != ours.out.dtype or _index(view) != _index(ours.out)):
                return None
        kept = [slot for slot in range(consumer.slots) if slot not in slots or slot == theirs.out.slot]
        total = self.slots - 1 + len(kept)
        if total > MOST_SLOTS or len([*walk(ours.value), *walk(theirs.value)]) > _MOST_NODES:
            return None
        moved = {slot: self.slots - 1 + position for position, slot in enumerate(kept)}
        # Rounding what is no longer stored keeps results the same to the bit, whether or not steps happen to fuse.
        produced = rounded(ours.value, ours.out.dtype)

        def leaf(node: Load | Scalar | Result) -> Expression:
            if isinstance(node, Load):
                return produced if node.view.slot in slots else Load(replace(node.view, slot=moved[node.view.slot]))
            return replace(node, slot=moved[node.slot]) if isinstance(node, Scalar) else node

        epilogue = Epilogue(replace(theirs.out, slot=total - 1), substitute(theirs.value, leaf))
        step = KernelStep(self._adapter, None if self.pointwise else self._kernel, epilogue, total, 1)
        if not self.pointwise:
            step.label, step.cost = f"{self.label.removesuffix(' +')} +", self.cost + consumer.cost / 2
        return step, kept

    def code(self) -> Code:
        kernel = self._kernel
        constants: dict[str, Constant] = {}
        accessors = []

        def declare(name: str, view: View) -> str:
            constants[name], constants[f"{name}_index"] = Address(view.slot), _index(view)
            return f"{name}, {view.dtype.itemsize}, {access(view, kernel.width)}"

        for name, value in kernel.arguments.items():
            if isinstance(value, Read | Write):
                stored = storage(value.view.dtype)
                described = f"({declare(name, value.view)}, {stored.name}, {stored.arithmetic.value})"
                accessors += [f"DECLARE_READ{described}", *[f"DECLARE_WRITE{described}"] * isinstance(value, Write)]
            else:
                constants[name] = Address(value.slot) if isinstance(value, View) else value
        defines: dict[str, Define] = {
            "THREADS": kernel.threads,
            "WIDTH": kernel.width,
            "ACCESSORS": " ".join(accessors),
            "HAS_EPILOGUE": self._epilogue is not None,
            **kernel.defines,
        }
        if self._epilogue is not None:
            loads = self._epilogue.loads
            defines |= {
                "RESULT": kernel.result.value,
                "OPERANDS": max(len(loads), 1),
                "LOAD_OPERANDS": " ".join(
                    f"LOAD_OPERAND({n}, {declare(f'operand{n}', view)})" for n, view in enumerate(loads)
                ),
                "COMPUTE": _statements(self._epilogue),
                "STORE_RESULT": f"STORE_TARGET({declare('target', self._epilogue.out)})",
            }
        packer = Packer(self.slots, constants, self._adapter.push_bytes)
        source = assemble(kernel.file, defines | packer.defines, self._adapter)
        return Code(Shader(source, kernel.subgroup_size), packer.constants, packer.overflow)


def _statements(epilogue: Epilogue) -> str:
    """Computes `bits[lane]`. Each value is `precise`, so that fusing two formulas cannot contract them into one."""
    if isinstance(epilogue.value, Load) and epilogue.value.view.dtype == epilogue.out.dtype:
        return "bits[lane] = operands.bits[0][lane];"
    stored = storage(epilogue.out.dtype)
    root = convert(epilogue.value, stored.arithmetic)
    names: dict[Expression, str] = {}
    lines, loads = [], 0
    for node in walk(root):
        if isinstance(node, Formula):
            known = {name: names[value] for name, value in node.inputs.items()}
            text = "".join(known.get(word, word) for word in re.split(r"((?<![\w.])\w+)", node.text))
        elif isinstance(node, Load):
            text = f"decode_{STORAGE[node.view.dtype].name}(operands.bits[{loads}][lane])"
            loads += 1
        elif isinstance(node, Scalar):
            text = f"decode_{STORAGE[NATURAL_DTYPE[node.arithmetic]].name}(unpackUint2x32(pushed.slots[{node.slot}]))"
        else:
            text = "result[lane]"
        names[node] = f"value{len(names)}"
        lines.append(f"precise {node.arithmetic.value} {names[node]} = {text};")
    return " ".join([*lines, f"bits[lane] = encode_{stored.name}({names[root]});"])
