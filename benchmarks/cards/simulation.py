"""Opens the simulated card as `vk`. Its driver compiles; its memory is ours, and its launches go to a callback."""

import json
import mmap
import sys
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from typing import Any
from unittest import mock

from vk_runtime.backend import devices
from vk_runtime.driver import cache, device, executables, selection
from vk_runtime.driver.api import device_function, vk
from vk_runtime.driver.commands import Commands
from vk_runtime.driver.heap import Chunk
from vk_runtime.driver.launch import Step
from vk_runtime.driver.memory import Span
from vk_runtime.driver.programs import Programs, Shader

_MEMORY = 16 << 30


@dataclass(frozen=True)
class Binary:
    """A kernel as the driver compiled it."""

    statistics: dict[str, float]
    subgroup_size: int
    assembly: str


class _Disassembler(Programs):
    """Makes a Binary of each kernel in place of a pipeline, and keeps it on disk."""

    def _create(self, shader: Shader, flags: int = 0) -> Binary:
        entry = f"binaries/{self._adapter.cache_key}/{sha256(repr(shader).encode()).hexdigest()}"
        if stored := cache.read(entry):
            return Binary(**json.loads(zlib.decompress(stored)))
        pipeline = super()._create(shader, vk.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR)
        properties = executables.entries(
            self._device,
            "vkGetPipelineExecutablePropertiesKHR",
            vk.VkPipelineInfoKHR(pipeline=pipeline),
            "VkPipelineExecutablePropertiesKHR",
            vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_PROPERTIES_KHR,
        )
        binary = Binary(
            executables.statistics(self._device, pipeline), properties[0].subgroupSize, self._assembly(pipeline)
        )
        vk.vkDestroyPipeline(self._device, pipeline, None)
        cache.write(entry, zlib.compress(json.dumps(asdict(binary)).encode(), 1))
        return binary

    def _assembly(self, pipeline: Any) -> str:
        """The last of the compiler's stages."""
        function = "vkGetPipelineExecutableInternalRepresentationsKHR"
        subject = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline)
        kind = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR
        stages = executables.entries(
            self._device, function, subject, "VkPipelineExecutableInternalRepresentationKHR", kind
        )
        last = stages[len(stages) - 1]
        last.pData = text = vk.ffi.new("char[]", last.dataSize + 1)
        count = vk.ffi.new("uint32_t *", len(stages))
        device_function(self._device, function)(self._device, vk.ffi.addressof(subject), count, stages)
        return vk.ffi.string(text).decode()

    def statistics(self, shader: Shader) -> dict[str, float]:
        return self.request(shader).result().statistics

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _save_soon(self) -> None:
        """There are no pipelines to save."""


class Memory:
    """The card's address space, in pages of ours that cost nothing until they are touched."""

    START = (1 << 32) - (64 << 10)
    """Just below a multiple of 2^32, so that addresses carry into their upper word."""

    def __init__(self) -> None:
        self.bytes = memoryview(mmap.mmap(-1, _MEMORY, mmap.MAP_PRIVATE))
        self.used = 0


class _Heap:
    mapped, total = True, _MEMORY

    def __init__(self, memory: Memory) -> None:
        self._memory, self.reserved = memory, 0

    def room(self, *, fresh: bool = False) -> int:
        return _MEMORY - self._memory.used

    def allocate(self, size: int) -> Chunk:
        start = self._memory.used
        self._memory.used += size
        return Chunk(None, None, Memory.START + start, size, self._memory.bytes[start : start + size])

    def free(self, chunk: Chunk) -> None:
        """Addresses are not used again."""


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


class Card:
    """The one simulated card of this process."""

    def __init__(self, name: str) -> None:
        self.name, self.memory = name, Memory()
        self._steps: list[Step] = []
        [adapter] = selection.adapters()
        selection.adapters()[:] = [replace(adapter, total_memory=_MEMORY, max_allocation=_MEMORY)]
        parts = {
            "Programs": _Disassembler,
            "Heap": lambda *_: _Heap(self.memory),
            "Commands": lambda *_: _Commands(self._launch),
            "Timeline": lambda *_: None,
        }
        with mock.patch.multiple(device, **parts):  # type: ignore[call-overload]
            self.gpu = devices.gpu()

    def launches(self, run: Callable[[], object]) -> list[Step]:
        """The steps that an operator launches. The `pipeline` of each is a Binary."""
        self._steps = []
        _result = run()  # or its launch would be dropped
        self.gpu.device.synchronize()
        return self._steps

    def _launch(self, step: Step, addresses: list[int]) -> None:
        self._steps.append(step)
