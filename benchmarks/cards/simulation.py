"""Opens the simulated card as `vk`. Its driver compiles, its memory is ours, and the emulator may run its launches."""

import bisect
import mmap
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from vk_runtime.backend import devices
from vk_runtime.driver import device, selection
from vk_runtime.driver.commands import Commands
from vk_runtime.driver.heap import Chunk
from vk_runtime.driver.launch import Step
from vk_runtime.driver.memory import ALIGNMENT, Span

from . import emulator, mesa
from .binaries import Binary, Disassembler

_SPACE = 1 << 38
_MAP_NORESERVE = 0x4000
_PUSH_BYTES = 512  # a kernel may fetch more of them than it uses


class _Memory:
    """Stands in for every pool. Its pages cost nothing until they are touched, and no address is used twice."""

    def __init__(self, start: int) -> None:
        self.start = self._next = start
        self.contents = np.frombuffer(mmap.mmap(-1, _SPACE, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
        self.heap = SimpleNamespace(mapped=True, total=_SPACE, room=lambda: _SPACE)
        self.poisons = False
        """Whether new memory reads as NaN, so that a result that was never written shows."""
        self._lent: list[range] = []

    def allocate(self, nbytes: int) -> Span:
        self._lent.append(range(address := self._next, address + nbytes))
        self._next += nbytes + 2 * ALIGNMENT & -ALIGNMENT
        window = self.contents[address - self.start :][:nbytes]
        if self.poisons:
            window[:] = 0xFF
        return Span(Chunk(None, None, address, nbytes, window.data), address, nbytes, 0, [])

    def holding(self, address: int) -> range:
        return self._lent[max(0, bisect.bisect(self._lent, address, key=lambda lent: lent.start) - 1)]

    def close(self) -> None:
        """It ends with the process."""


class _Commands(Commands):
    """Does everything at once, so there is nothing to submit or to wait for."""

    def __init__(self, launched: Callable[[Step, list[int]], None]) -> None:
        self._launched = launched
        self.epoch, self.finished = 1, sys.maxsize
        self.lost = self.timings = None
        self.timeline = self.upload_timeline = mock.Mock(submitted=0)

    def dispatch(self, step: Step, addresses: list[int], first: int) -> int:
        self._launched(step, addresses)
        return step.groups

    def copy(self, step: Step, source: Span, start: int, target: Span, to: int, nbytes: int) -> None:
        target.window(to, nbytes)[:] = source.window(start, nbytes)

    def write(self, span: Span, contents: bytes) -> None:
        span.window(0, len(contents))[:] = contents

    barrier = submit = keep_busy = close = lambda self: None


class Launch(NamedTuple):
    step: Step
    binary: Binary
    profile: emulator.Profile | None


class Card:
    """The one simulated card of this process."""

    def __init__(self, name: str, **reports: Any) -> None:
        """`reports` replaces fields of its adapter."""
        self.name, self.generation = name, mesa.CARDS[name].generation
        # RADV keeps push constants in 4 GiB whose upper address word is fixed. Ours lie at the end of those, so the
        # tensors that follow them start on one side of a carry into that word, and go on beyond it.
        upper_word = 0 if self.generation == 8 else 0xFFFF8000
        self._memory = _Memory((upper_word + 1 << 32) - (64 << 10))
        self._pushed = self._memory.allocate(_PUSH_BYTES)
        self._launches: list[Launch] = []
        self._executes = False
        [adapter] = selection.adapters()
        # The defaults themselves are on trial, so the runtime must not step around one that spills.
        reports = {"total_memory": 16 << 30, "max_allocation": 4 << 30, "reports_spills": False, **reports}
        selection.adapters()[:] = [replace(adapter, **reports)]
        parts: dict[str, Any] = {
            "Programs": partial(Disassembler, self.generation),
            "Pool": lambda *_: self._memory,
            "Commands": lambda *_: _Commands(self._launch),
            "Heap": lambda *_: None,
            "Timeline": lambda *_: None,
        }
        with mock.patch.multiple(device, **parts):
            self.gpu = devices.gpu()

    def launches(self, run: Callable[[], object], execute: bool = False) -> list[Launch]:
        """What an operator launches."""
        self._launches, self._executes, self._memory.poisons = [], execute, execute
        try:
            _result = run()  # or its launch would be dropped
            self.gpu.device.synchronize()
        except emulator.Fault as fault:
            self.gpu.device.queue.abandon(fault)
            raise
        finally:
            self._executes = False
        return self._launches

    def _launch(self, step: Step, addresses: list[int]) -> None:
        # Planners choose kernels by what their probes of the card find, so those run whenever they can.
        executes = self._executes or (self.generation and "probe" in step.label)
        self._launches.append(Launch(step, step.pipeline, self._execute(step, addresses) if executes else None))

    def _execute(self, step: Step, addresses: list[int]) -> emulator.Profile:
        programs, binary, pushed = self.gpu.device.programs, step.pipeline, self._pushed
        assert isinstance(programs, Disassembler) and self.generation
        constants = step.packer.pack(*addresses, 0, step.constants)
        pushed.window(0, len(constants))[:] = constants
        reserved, has_pointer, words = programs.preloaded(step.shader)
        registers = [0] * reserved + [pushed.address & 0xFFFFFFFF] * has_pointer
        tensors = [self._memory.holding(address) for address in (pushed.address, *addresses)]
        dispatch = emulator.Dispatch(
            assembly=binary.assembly,
            generation=self.generation,
            groups=step.groups,
            threads=int(re.findall(r"#define THREADS (\d+)", step.shader.source)[0]),
            lanes=binary.subgroup_size,
            shared_bytes=int(binary.statistics["LDS size"]),
            user_registers=registers + [pushed.window(0, _PUSH_BYTES).cast("I")[word] for word in words],
            memory=emulator.GlobalMemory(self._memory.contents, self._memory.start, tensors),
        )
        return emulator.execute(dispatch)
