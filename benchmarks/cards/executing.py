"""Runs small, ragged problems through every engine's kernels in the emulator, and compares with the CPU in fp64."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

import qlinear_op
from vk_runtime import VulkanError
from vk_runtime.kernels.gemm.engines import PACKED_FP16

from . import choices, counts
from .catalog import weights
from .choices import Choice
from .emulator import Fault, Profile
from .simulation import Card

FAMILIES = ("e4m3", "int8-convrot", "w4a4", "awq", "mxfp8", "nvfp4", "w4a8", "Q8_0", "Q4_0", "Q4_K", "IQ4_NL")
"""One weight format of each family."""
_FLUSH_DEPTH = 128  # a multiple of any depth at which an engine does something only now and then


class Case(NamedTuple):
    name: str
    choice: Choice
    function: Callable[..., Tensor]
    operands: Callable[[], list[Any]]


def _normal(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Any]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def _with_weight(dtype: torch.dtype, name: str) -> list[Any]:
    return [*_normal(dtype, (37, 256)), weights(72, 256, dtype)[name]]


def _case(name: str, choice: Choice, function: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Case:
    return Case(name, choice, function, functools.partial(_normal, choice.dtype, *shapes))


def _of_engine(engine: Choice) -> Iterator[Case]:
    tiled = choices.with_tiles(engine, tuning=False)
    for choice in tiled:
        tile = choice.tile
        assert tile
        m, n, k = tile.m + 5, tile.n + 8, max(2 * tile.k, 64) + 24
        yield _case("gemm", choice, F.linear, (m, k), (n, k), (n,))
        if not engine.engine.is_int8:
            image, filters = (2, 16, m // 14 + 1, 7), (n, 16, 3, 3)
            yield _case("conv", choice, functools.partial(F.conv2d, padding=1), image, filters, (n,))
    best = tiled[0]
    yield _case("gemm-whole", best, F.linear, (40, _FLUSH_DEPTH), (48, _FLUSH_DEPTH))
    yield _case("gemm-odd", best, F.linear, (37, 45), (19, 45))
    if not engine.engine.is_int8:
        yield _case("gemm-batched", best, torch.bmm, (2, 37, 45), (2, 45, 19))
        yield _case("conv-strided", best, functools.partial(F.conv2d, stride=2), (1, 3, 13, 11), (10, 3, 3, 3))
    if engine.engine.scales(torch.bfloat16):
        yield _case("gemm", replace(best, dtype=torch.bfloat16), F.linear, (37, 72), (24, 72))
    if engine.dtype != torch.float32:
        for name in FAMILIES:
            weighted = functools.partial(_with_weight, engine.dtype, name)
            yield Case(f"lowbit-{name}", best, qlinear_op.linear, weighted)
    for size in (40, 64, 80, 128, 160):
        for choice in choices.with_blocks(engine, size, tuning=False):
            assert choice.block
            queries, keys = choice.block.m + 3, 141
            attend = functools.partial(choice.attention, is_causal=size == 80)
            mask = [(queries, keys)] * (size == 64)
            name = f"attention-{size}{ {64: '-masked', 80: '-causal'}.get(size, '') }"
            yield _case(name, choice, attend, (1, 2, queries, size), *[(1, 2, keys, size)] * 2, *mask)


def _on_card(card: Card, case: Case) -> tuple[Tensor, list[Profile]]:
    results = []
    with case.choice.forced():
        launches = card.launches(
            lambda: results.append(case.function(*tree_map_only(Tensor, lambda x: x.to("vk"), case.operands())).cpu()),
            execute=True,
        )
    return results[0], [launch.profile for launch in launches if launch.profile]


def error_of(card: Card, case: Case) -> float:
    """The largest difference from the CPU, relative to the largest result."""
    actual, profiles = _on_card(card, case)
    assert profiles, "nothing was executed"
    operands = [
        each.double() if isinstance(each, Tensor) else qlinear_op.dequantize(each).double() for each in case.operands()
    ]
    expected = (F.linear if case.function is qlinear_op.linear else case.function)(*operands)
    return float((actual - expected).abs().max() / expected.abs().max())


def _tolerance(choice: Choice) -> float:
    """Of the largest result. It covers the result's rounding and that of weights to 16 bits, or the noise of fp32 sums.

    int8 adds its codes' steps, and the packed engine a rounding to fp16 after every product.
    """
    added = 0.025 if choice.engine.is_int8 else 2e-3 if choice.engine is PACKED_FP16 else 0
    return max(torch.finfo(choice.dtype).eps, 4e-6) + added


def cases() -> Iterator[Case]:
    for engine in choices.engines():
        for case in _of_engine(engine):
            yield case._replace(name=f"{case.name} {case.choice}")


def execute_all(card: Card, only: str) -> tuple[int, list[str]]:
    """Returns how many cases ran, and the failures."""
    chosen, failures = [case for case in cases() if re.search(only, case.name)], []
    for case in chosen:
        try:
            error = error_of(card, case)
        except (Fault, VulkanError) as fault:
            failures.append(f"{case.name}: {fault}")
            continue
        print(f"executed, error {error:.1e}  {case.name}", flush=True)
        if not error <= _tolerance(case.choice):
            failures.append(f"{case.name}: the error is {error:.1e}, and may be {_tolerance(case.choice):.1e}")
    return len(chosen), failures


def _steady_state(card: Card, short: Case, long: Case) -> Profile:
    """What a wave of the busiest kernel does more for the long problem than for the short."""
    less, more = (max(_on_card(card, case)[1], key=lambda each: each.instructions.total()) for case in (short, long))
    return Profile(
        more.instructions - less.instructions,
        more.shared_cycles - less.shared_cycles,
        more.least_shared_cycles - less.least_shared_cycles,
    )


def _main_loops(length: int) -> Iterator[Case]:
    """Each engine's best GEMM and its attention, with this much depth or this many keys."""
    for engine in choices.engines():
        best = choices.with_tiles(engine, tuning=False)[0]
        yield _case(f"ceiling-gemm {best}", best, F.linear, (16, length), (16, length))
        for choice in choices.with_blocks(engine, 128, tuning=False):
            shapes = (1, 16, 128), (1, length, 128), (1, length, 128)
            yield _case(f"ceiling-attention-128 {choice}", choice, choice.attention, *shapes)


def print_ceilings(card: Card, only: str) -> int:
    """Counts what really runs, so inner loops and branches weigh what they should. Returns how many it printed."""
    printed = 0
    for short, long in zip(_main_loops(2 * _FLUSH_DEPTH), _main_loops(3 * _FLUSH_DEPTH), strict=True):
        if re.search(only, short.name):
            profile = _steady_state(card, short, long)
            costs = (counts.amd_cost(line, card.name == "RDNA4") for line in profile.instructions.elements())
            loop, cycles = counts.Loop(list(filter(None, costs)), nested=False), profile.shared_cycles
            shared = f"{cycles / loop.slots:.2f} cycles a slot, {cycles / profile.least_shared_cycles:.2f} of the least"
            print(f"{loop.products_per_slot:5.2f} products a slot; shared memory {shared}  {short.name}", flush=True)
            printed += 1
    return printed
