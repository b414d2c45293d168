"""Runs a dispatch: sets up its waves, and steers them through branches and barriers."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from . import alu, lanes, memory, wmma
from .assembly import SCC, TTMP, VCC, Operand, listing, parse
from .memory import GlobalMemory, SharedMemory
from .waves import Array, Fault, Waves

_MOST_INSTRUCTIONS = 5_000_000
_NO_EFFECT = re.compile(
    r"s_(wait|nop|clause|delay_alu|sendmsg|setprio|\w*inst_prefetch|barrier_signal)|buffer_gl\d_inv|global_(inv|wb)|v_nop"
)
_CONTROL = re.compile(r"s_(c?branch|barrier$|barrier_wait|endpgm)")
_CONDITIONS: dict[str, Callable[[Waves], Array]] = {
    "scc1": lambda waves: waves.s[SCC, :, 0] != 0,
    "scc0": lambda waves: waves.s[SCC, :, 0] == 0,
    "execnz": lambda waves: waves.active.any(axis=1),
    "execz": lambda waves: ~waves.active.any(axis=1),
    "vccnz": lambda waves: waves.read_mask(Operand("s", VCC, 2)).any(axis=1),
    "vccz": lambda waves: ~waves.read_mask(Operand("s", VCC, 2)).any(axis=1),
}
_Action = Callable[[Waves, GlobalMemory, SharedMemory], None]


@dataclass(frozen=True)
class Dispatch:
    assembly: str
    generation: int
    """8 for gfx803, to 12 for RDNA4."""
    groups: int
    threads: int
    lanes: int
    shared_bytes: int
    user_registers: list[int]
    """What the driver puts in the first scalar registers."""
    memory: GlobalMemory


class Profile(NamedTuple):
    """What the first wave did."""

    instructions: Counter[str]
    shared_cycles: int
    least_shared_cycles: int


@functools.lru_cache(1 << 16)
def _decode(text: str, generation: int) -> _Action | None:
    if _NO_EFFECT.match(text):
        return None
    if setter := alu.set_rounding(text):
        return lambda waves, *_: setter(waves)
    try:
        first, *others = map(parse, text.split(" :: "))
        if re.match(r"ds_|flat_|global_|buffer_|s_load", text):
            return memory.decode(first)
        unit = wmma if text.startswith("v_wmma") else alu
        action = lanes.decode(first, generation) or unit.decode(first, generation)
        if others:
            action = alu.together([action, alu.decode(others[0], generation)])  # type: ignore[list-item]
    except (KeyError, ValueError, IndexError, AttributeError) as error:
        raise Fault("the emulator does not know this instruction") from error
    return lambda waves, *_: action(waves)


def _start(dispatch: Dispatch, waves_in_group: int) -> Waves:
    """The hardware adds each wave's place to the driver's registers."""
    waves = Waves(dispatch.groups * waves_in_group, dispatch.lanes)
    group, wave = np.divmod(np.arange(dispatch.groups * waves_in_group)[:, None], waves_in_group)
    given = len(dispatch.user_registers)
    waves.s[:given] = np.array(dispatch.user_registers)[:, None, None]
    if dispatch.generation >= 12:
        waves.s[TTMP + 9], waves.s[TTMP + 8] = group, wave << 25
    else:
        waves.s[given], waves.s[given + 1] = group, wave << 20 | wave << 6 | waves_in_group
    waves.v[0] = thread = wave * dispatch.lanes + np.arange(dispatch.lanes)
    waves.write_mask(waves.exec, thread < dispatch.threads)
    return waves


def _run(dispatch: Dispatch) -> Profile:
    """The waves that are furthest behind run next, so that those that have parted at a branch meet again."""
    lines, labels = listing(dispatch.assembly)
    waves_in_group = -(-dispatch.threads // dispatch.lanes)
    waves = _start(dispatch, waves_in_group)
    shared = SharedMemory(dispatch.groups, waves_in_group, dispatch.shared_bytes)
    places = np.zeros(dispatch.groups * waves_in_group, int)
    waiting, ended = np.zeros_like(places, bool), np.zeros_like(places, bool)
    executed: Counter[str] = Counter()
    budget = _MOST_INSTRUCTIONS
    while not ended.all():
        if (waiting | ended).all():
            shared.barrier()
            waiting[:] = False
        first = end = places[~waiting & ~ended].min()
        running = (places == first) & ~waiting & ~ended
        waves.select(running[:, None])
        while not _CONTROL.match(line := lines[end]):
            try:
                if action := _decode(line, dispatch.generation):
                    action(waves, dispatch.memory, shared)
            except Fault as fault:
                raise Fault(f"{line}: {fault}") from fault.__cause__
            end += 1
        executed.update(lines[first:end] if running[0] else ())
        if (budget := budget - (end + 1 - first)) < 0:
            raise Fault("the kernel does not end")

        opcode, _, label = line.partition(" ")
        places[running] = end + 1
        if "branch" in opcode:
            taken = opcode == "s_branch" or _CONDITIONS[opcode.removeprefix("s_cbranch_")](waves)
            places[running & taken] = labels[label]
        else:
            (ended if opcode == "s_endpgm" else waiting)[running] = True
    shared.barrier()
    return Profile(executed, shared.cycles, shared.least_cycles)


def execute(dispatch: Dispatch) -> Profile:
    torch.set_flush_denormal(True)  # as RADV has the GPU do in fp32; it holds for NumPy too
    try:
        with np.errstate(all="ignore"):
            return _run(dispatch)
    finally:
        torch.set_flush_denormal(False)
