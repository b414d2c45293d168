"""Kernels as a driver compiled them: their statistics, their assembly, and where RADV puts their arguments."""

import functools
import json
import re
import struct
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

from vk_runtime.driver import cache, executables
from vk_runtime.driver.api import device_function, vk
from vk_runtime.driver.programs import Programs, Shader

from . import listings

_PROBED_WORDS = (1, 3, 6, 8, 11, 14, 16, 19, 23, 26, 29)
_UNUSED_REGISTER = 0xFF  # as in the header's next entry
_PROBE = Shader(f"""#version 460
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
layout(push_constant) uniform Pushed {{ uint words[32]; }};
layout(buffer_reference) buffer Target {{ uint word; }};
void main() {{ Target(uvec2(gl_WorkGroupID.x, 1)).word = {" ^ ".join(f"words[{n}]" for n in _PROBED_WORDS)}; }}
""")


@dataclass(frozen=True)
class Binary:
    statistics: dict[str, float]
    subgroup_size: int
    assembly: str


class Preloaded(NamedTuple):
    """What RADV has put in the first scalar registers when a kernel starts, in this order."""

    reserved: int
    """The number of registers for its own use. From Mesa 26.3 there are none on RDNA3 and later."""
    has_pointer: bool
    """Whether the low half of the push constants' address follows, as the kernel reads more of them than `words`."""
    words: list[int]
    """Of the push constants."""


class _HeaderLayout(NamedTuple):
    """Places are counted from the header's end."""

    reserved: int
    mask_at: int
    registers_at: int


def _mask_bytes(words: tuple[int, ...]) -> bytes:
    return struct.pack("<Q", sum(1 << word for word in words))


class Disassembler(Programs):
    """Makes a Binary of each kernel in place of a pipeline."""

    def __init__(self, generation: int | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._generation = generation
        self._retired: deque[Any] = deque()

    def _retire(self, pipeline: Any) -> None:
        """A few stay. RADV frees its arena of code with the last pipeline, and the shim never gets that memory back."""
        self._retired.append(pipeline)
        if len(self._retired) > 32:
            vk.vkDestroyPipeline(self._device, self._retired.popleft(), None)

    def _kept(self, kind: str, shader: Shader, compute: Callable[[Shader], Any]) -> Any:
        entry = f"{kind}/{self._adapter.cache_key}/{sha256(repr(shader).encode()).hexdigest()}"
        if stored := cache.read(entry):
            return json.loads(zlib.decompress(stored))
        cache.write(entry, zlib.compress(json.dumps(found := compute(shader)).encode(), 1))
        return found

    def _create(self, shader: Shader) -> Binary:
        statistics, lanes, assembly = self._kept("assembly", shader, self._disassemble)
        return Binary(statistics, lanes, listings.mended(assembly, self._generation, lanes))

    def _disassemble(self, shader: Shader) -> tuple[dict[str, float], int, str]:
        pipeline = self._build(shader, None, vk.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR)
        properties = executables.entries(
            self._device,
            "vkGetPipelineExecutablePropertiesKHR",
            vk.VkPipelineInfoKHR(pipeline=pipeline),
            "VkPipelineExecutablePropertiesKHR",
            vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_PROPERTIES_KHR,
        )
        found = executables.statistics(self._device, pipeline), properties[0].subgroupSize, self._assembly(pipeline)
        self._retire(pipeline)
        return found

    def preloaded(self, shader: Shader) -> Preloaded:
        """No query tells this, but the header that a pipeline cache stores before a kernel's code does."""
        return Preloaded(*self._kept("registers", shader, self._read_preloaded))

    def _read_preloaded(self, shader: Shader) -> tuple[int, bool, list[int]]:
        header, (reserved, mask_at, registers_at) = self._header(shader), self._header_layout
        [mask] = struct.unpack_from("<Q", header, mask_at)
        first, count = struct.unpack_from("<BB", header, registers_at)
        assert count == mask.bit_count() and first in (reserved, reserved + 1), "RADV has changed"
        return reserved, first > reserved, [word for word in range(64) if mask >> word & 1]

    @functools.cached_property
    def _header_layout(self) -> _HeaderLayout:
        """Where the mask of words is, and their first register and count. Found by a kernel whose values are known."""
        header, assembly = self._header(_PROBE), self.request(_PROBE).result().assembly
        reserved = int(re.findall(r"s_xor_b32 s\d+, s(\d+)", assembly)[0])  # where it finds its first word
        fields = _mask_bytes(_PROBED_WORDS), bytes([reserved, len(_PROBED_WORDS), _UNUSED_REGISTER])
        return _HeaderLayout(reserved, *(header.rindex(field) - len(header) for field in fields))

    def _header(self, shader: Shader) -> bytes:
        """What precedes the kernel's code in a pipeline cache of its own."""
        own = vk.vkCreatePipelineCache(self._device, vk.VkPipelineCacheCreateInfo(), None)
        self._retire(self._build(shader, own))
        contents = self._contents(own)
        vk.vkDestroyPipelineCache(self._device, own, None)
        *_, unmended = self._kept("assembly", shader, self._disassemble)
        encodings = re.findall(r"; ((?:[0-9a-f]{8} ?)+)$", unmended, re.MULTILINE)
        code = [int(word, 16) for word in " ".join(encodings[:3]).split()]
        return contents[: contents.index(struct.pack(f"<{len(code)}I", *code))]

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
