"""The runtime's engines and tiles on a card, and a way to make it use one of them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

import torch

from vk_runtime.backend import devices
from vk_runtime.kernels.attention import blocks
from vk_runtime.kernels.attention.workgroup import Block, Engines, for_block
from vk_runtime.kernels.core.plan import Plan
from vk_runtime.kernels.gemm import cost_model, tiles, winograd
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

    @contextlib.contextmanager
    def forced(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(runtime_engines, "choose", return_value=self.engine))
            stack.enter_context(mock.patch.object(winograd, "pays", return_value=False))
            if self.tile:
                stack.enter_context(
                    mock.patch.object(cost_model, "choose", return_value=(0.0, cost_model.Schedule(self.tile)))
                )
            if self.block:
                stack.enter_context(mock.patch.object(blocks, "choose", return_value=self.block))
            stack.callback(devices.changed)
            devices.changed()
            yield


def _short(value: object) -> str:
    """A tile or a block as its numbers alone."""
    if not hasattr(value, "__dataclass_fields__"):
        return str(value)
    return "x".join(name if item is True else _short(item) for name, item in vars(value).items() if item is not False)


def engines() -> list[Choice]:
    """Each engine that the card offers, with each dtype that it takes."""
    adapter = devices.gpu().device.adapter
    found = [Choice(engine, engine.operand) for engine in ENGINES if engine.offered(adapter) and not engine.is_int8]
    return [*found, Choice(FMA, torch.float16), Choice(FMA, torch.bfloat16)]


def with_tiles(choice: Choice, tuning: bool) -> list[Choice]:
    """The default tiles, the fastest first; with `tuning`, all that it tries."""
    plan = Plan(devices.gpu())
    listed = tiles.candidates(plan.adapter, choice.engine) if tuning else tiles.in_use(plan, choice.engine)
    return [Choice(choice.engine, choice.dtype, tile=tile) for tile in listed]


def with_blocks(choice: Choice, head: int, tuning: bool) -> list[Choice]:
    """The default block for heads of this size; with `tuning`, all that it tries."""
    plan, engine, dtype = Plan(devices.gpu()), choice.engine, choice.dtype
    pair = Engines(engine, engine)
    listed = [blocks.choose(plan, pair, head, head)]
    if tuning:
        listed = blocks.candidates(plan.adapter, pair, head)
    fitting = [block for block in listed if for_block(plan, pair, block, head, head).fits(plan.adapter)]
    return [Choice(engine, dtype, block=block) for block in fitting]
