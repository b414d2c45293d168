"""The runtime's engines and tiles on a card, and a way to make it use one of them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from unittest import mock

import torch
import torch.nn.functional as F

import vk_runtime
from vk_runtime.backend import devices
from vk_runtime.kernels.attention import blocks
from vk_runtime.kernels.attention import int8 as int8_attention
from vk_runtime.kernels.attention.workgroup import Block, Engines, for_block
from vk_runtime.kernels.core.integers import round_up
from vk_runtime.kernels.core.plan import Plan
from vk_runtime.kernels.gemm import cost_model, int8, tiles, winograd
from vk_runtime.kernels.gemm import engines as runtime_engines
from vk_runtime.kernels.gemm.engines import ENGINES, FMA, Engine
from vk_runtime.kernels.gemm.workgroup import Tile


@dataclass(frozen=True)
class Choice:
    engine: Engine
    dtype: torch.dtype
    tile: Tile | None = None
    block: Block | None = None

    def __str__(self) -> str:
        parts = (
            self.engine.name.lower().replace(" ", "-"),
            str(self.dtype).removeprefix("torch."),
            self.tile or self.block or "",
        )
        return " ".join(map(_short, parts)).strip()

    @property
    def attention(self) -> Callable[..., torch.Tensor]:
        return vk_runtime.int8_attention if self.engine.is_int8 else F.scaled_dot_product_attention

    @property
    def float_engine(self) -> Engine:
        """Beside an int8 engine, the fastest of its kind for fp16."""
        if not self.engine.is_int8:
            return self.engine
        alike = [each.engine for each in engines() if each.engine.matrix_cores == self.engine.matrix_cores]
        floats = [engine for engine in alike if engine.operand in (torch.float16, torch.float32)]
        return max(floats, key=lambda engine: engine.nominal_speed, default=FMA)

    @contextlib.contextmanager
    def forced(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(devices.gpu(), "policy", "always" if self.engine.is_int8 else "off"))
            stack.enter_context(mock.patch.object(int8, "fastest_engine", return_value=self.engine))
            stack.enter_context(mock.patch.object(runtime_engines, "choose", return_value=self.float_engine))
            stack.enter_context(mock.patch.object(winograd, "pays", return_value=False))
            if self.tile:
                stack.enter_context(
                    mock.patch.object(cost_model, "choose", return_value=(0.0, cost_model.Schedule(self.tile)))
                )
            if self.block:
                stack.enter_context(mock.patch.object(blocks, "ranked", return_value=[self.block]))
            stack.callback(devices.changed)
            devices.changed()
            yield


def _short(value: object) -> str:
    """A tile or a block as its numbers alone."""
    if not is_dataclass(value):
        return str(value)
    shown = [field.name for field in fields(value) if getattr(value, field.name) != field.default]
    return "x".join(name if (item := getattr(value, name)) is True else _short(item) for name in shown)


def engines() -> list[Choice]:
    """Each engine that the card offers, with each dtype that it takes."""
    adapter = devices.gpu().device.adapter
    offered = [engine for engine in ENGINES if engine.offered(adapter)]
    found = [Choice(engine, torch.float16 if engine.is_int8 else engine.operand) for engine in offered]
    return [*found, Choice(FMA, torch.float16), Choice(FMA, torch.bfloat16)]


def with_tiles(choice: Choice, tuning: bool) -> list[Choice]:
    """The default tiles, the fastest first; with `tuning`, all that it tries."""
    plan = Plan(devices.gpu())
    listed = tiles.candidates(plan.adapter, choice.engine) if tuning else tiles.in_use(plan, choice.engine)
    return [replace(choice, tile=tile) for tile in listed]


def with_blocks(choice: Choice, head: int, tuning: bool, masked: bool = False) -> list[Choice]:
    """The default block for heads of this size; with `tuning`, all that it tries."""
    plan = Plan(devices.gpu())
    pair = Engines(choice.engine, choice.float_engine if choice.engine.matrix_cores else choice.engine)
    if pair.pv not in runtime_engines.usable(plan, "attention") or pair.qk.matrix_cores != pair.pv.matrix_cores:
        return []
    sizes = round_up(head, int8_attention.HEAD_MULTIPLE) if pair.qk.is_int8 else head, head
    listed = blocks.ranked(plan, pair, *sizes, masked)[:1]
    if tuning:
        listed = blocks.candidates(plan.adapter, pair, head)
        listed = [block for block in listed if for_block(plan, pair, block, *sizes).fits(plan.adapter)]
    return [replace(choice, block=block) for block in listed]
