"""The runtime's engines and tiles on a card, and a way to make it use one of them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

import torch

from vk_runtime.backend import devices
from vk_runtime.kernels.attention import blocks, flash
from vk_runtime.kernels.attention.blocks import Block
from vk_runtime.kernels.core.plan import Plan
from vk_runtime.kernels.gemm import gemm, tiles, winograd
from vk_runtime.kernels.gemm.engines import Engine, Tile, engine_for


@dataclass(frozen=True)
class Choice:
    engine: Engine
    dtype: torch.dtype
    tile: Tile | None = None
    block: Block | None = None

    def __str__(self) -> str:
        parts = (self.engine.name.lower(), str(self.dtype).removeprefix("torch."), self.tile or self.block or "")
        return " ".join(map(_short, parts)).strip()

    @contextlib.contextmanager
    def forced(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in (gemm, flash):
                stack.enter_context(mock.patch.object(module, "engine_for", return_value=self.engine))
            stack.enter_context(mock.patch.object(winograd, "pays", return_value=False))
            if self.tile:
                stack.enter_context(mock.patch.object(tiles, "choose", return_value=(0.0, self.tile, 1)))
            if self.block:
                stack.enter_context(mock.patch.object(flash, "_choose", return_value=self.block))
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
    plan, adapter = Plan(devices.gpu()), devices.gpu().device.adapter
    halves = (torch.float16, torch.bfloat16)
    found = [Choice(engine_for(plan, dtype, "linear"), dtype) for dtype in halves]
    found += [Choice(Engine.PAIRS, torch.float16)] * adapter.fp16_dot
    return list(dict.fromkeys([*found, *(Choice(Engine.PLAIN, dtype) for dtype in (torch.float16, torch.float32))]))


def with_tiles(choice: Choice, tuning: bool) -> list[Choice]:
    """The default tiles, the fastest first; with `tuning`, all that it tries."""
    plan = Plan(devices.gpu())
    listed = tiles.candidates(plan.adapter, choice.engine) if tuning else tiles.paces(plan, choice.engine)
    return [Choice(choice.engine, choice.dtype, tile=tile) for tile in listed]


def with_blocks(choice: Choice, head: int, tuning: bool) -> list[Choice]:
    """The default block for heads of this size; with `tuning`, all that it tries."""
    plan, engine, dtype = Plan(devices.gpu()), choice.engine, choice.dtype
    listed = [flash._choose(plan, engine, head, head, dtype)]
    if tuning:
        listed = blocks.candidates(plan.adapter, engine, head)
    fitting = [block for block in listed if flash.arrange(plan, engine, block, head, head, dtype).fits(plan.adapter)]
    return [Choice(engine, dtype, block=block) for block in fitting]
