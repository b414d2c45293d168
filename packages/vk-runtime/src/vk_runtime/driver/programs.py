"""Compute pipelines, compiled in the background and remembered on disk."""

import os
import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from . import cache, executables
from .adapter import Adapter
from .api import chain, vk
from .compiler import compiler
from .errors import VulkanError

SAVE_DELAY = 5.0  # seconds; compilations come in bursts, and one save serves a burst
_LARGEST_CACHE = 256 << 20  # beyond this it is mostly kernels of older releases, so it starts again


@dataclass(frozen=True)
class Shader:
    source: str
    subgroup_size: int | None = None
    """Set when the kernel needs whole subgroups of this size."""


class Programs:
    """A device's pipelines. All share one layout: push constants, and no descriptors."""

    def __init__(self, device: Any, adapter: Adapter) -> None:
        self._device = device
        self._adapter = adapter
        self._compiler = compiler()
        self._compiler.require("GL_EXT_spirv_intrinsics")
        if adapter.matrix_shape:
            self._compiler.require("GL_EXT_bfloat16" if adapter.bf16_matrix else "GL_KHR_cooperative_matrix")
        pushed = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=adapter.push_bytes)
        self.layout = vk.vkCreatePipelineLayout(
            device, vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[pushed]), None
        )
        self._entry = f"pipelines/{adapter.cache_key}"
        stored = cache.read(self._entry) or b""
        if len(stored) > _LARGEST_CACHE:
            stored = b""
        self._cache = vk.vkCreatePipelineCache(
            device,
            vk.VkPipelineCacheCreateInfo(initialDataSize=len(stored), pInitialData=vk.ffi.from_buffer(stored)),
            None,
        )
        self.pipelines: dict[Shader, Future[Any]] = {}
        self._workers = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "vk-compile")
        self._saving = threading.Lock()
        self._due: threading.Timer | None = None

    def request(self, shader: Shader) -> Future[Any]:
        if shader not in self.pipelines:
            try:
                self.pipelines[shader] = self._workers.submit(self._create, shader)
            except RuntimeError:  # the interpreter is shutting down, and starts no more work in threads
                self.pipelines[shader] = Future()
                self.pipelines[shader].set_result(self._create(shader))
            else:
                self._save_soon()
        return self.pipelines[shader]

    def _create(self, shader: Shader) -> Any:
        return self._build(shader, self._cache)

    def _build(self, shader: Shader, pipeline_cache: Any, flags: int = 0) -> Any:
        try:
            code = self._compiler.compile(shader.source)
        except VulkanError as error:
            lines = shader.source.splitlines()
            quoted = [lines[int(number) - 1].strip() for number in re.findall(r"kernel:(\d+):", str(error))[:1]]
            raise VulkanError(" ".join(["A kernel did not compile:", str(error), *quoted])) from None
        module = vk.vkCreateShaderModule(
            self._device, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), None
        )
        try:
            stage = vk.VkPipelineShaderStageCreateInfo(
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main"
            )
            if shader.subgroup_size:
                size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=shader.subgroup_size)
                stage.flags = vk.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
                chain(stage, size)
            if "pipelineExecutableInfo" in self._adapter.features:
                flags |= vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
            request = vk.VkComputePipelineCreateInfo(flags=flags, stage=stage, layout=self.layout)
            return vk.vkCreateComputePipelines(self._device, pipeline_cache, 1, [request], None)[0]
        finally:
            vk.vkDestroyShaderModule(self._device, module, None)

    def statistics(self, shader: Shader) -> dict[str, float]:
        """The driver's account of a kernel (registers, spills, occupancy), in its own words. Empty if it gives none."""
        if "pipelineExecutableInfo" not in self._adapter.features:
            return {}
        return executables.statistics(self._device, self.request(shader).result())

    def spills(self, shader: Shader) -> float:
        """How much of its registers the driver says that a kernel keeps in memory. Waits until it has compiled."""
        return executables.spills(self.statistics(shader))

    def _save_soon(self) -> None:
        if self._due:
            self._due.cancel()
        self._due = threading.Timer(SAVE_DELAY, self._save)
        self._due.daemon = True
        self._due.start()

    def _save(self) -> None:
        with self._saving:
            if self._due is None:
                return
            self._due = None
            if contents := self._contents(self._cache):
                cache.write(self._entry, contents)

    def _contents(self, pipeline_cache: Any) -> bytes:
        """Empty if the cache grew while it was read."""
        size = vk.ffi.new("size_t *")
        vk.lib.vkGetPipelineCacheData(self._device, pipeline_cache, size, vk.ffi.NULL)
        contents = vk.ffi.new("char[]", size[0])
        whole = vk.lib.vkGetPipelineCacheData(self._device, pipeline_cache, size, contents) == vk.VK_SUCCESS
        return vk.ffi.buffer(contents, size[0])[:] if whole else b""

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._save()
        for pipeline in self.pipelines.values():
            if not pipeline.cancelled() and not pipeline.exception():
                vk.vkDestroyPipeline(self._device, pipeline.result(), None)
        vk.vkDestroyPipelineCache(self._device, self._cache, None)
        vk.vkDestroyPipelineLayout(self._device, self.layout, None)
