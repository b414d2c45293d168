"""Command buffers: recording, barriers, submission and waiting.

Time on the GPU is counted in epochs. A barrier ends an epoch, and the timeline semaphore holds the last one that
has finished, so a span's `read` and `written` tell both whether a barrier is due and whether the host may touch it.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from .adapter import Adapter
from .api import device_function, vk
from .errors import DeviceLost, VulkanError
from .launch import Step
from .memory import Span
from .timeline import Timeline

LONGEST_DISPATCH = 0.1  # seconds; watchdogs reset a GPU after two
_LONGEST_BATCH = 0.04
_SHORTEST_BATCH = 0.001  # where the host is the slower, submitting more often only slows it further
_MOST_OUTSTANDING = 0.4  # beyond this, progress bars and Cancel would outrun the GPU
_MOST_LAUNCHES = 256
_MOST_BATCHES = 64
_LAUNCH_COST = 1e7
_LARGEST_UPDATE = 65536
_FIRST_GUESS = {"discrete": 1e-12, "cpu": 1e-10}  # seconds per unit of cost, until some work has been timed
_TIMESTAMPS = _MOST_LAUNCHES + 2


@dataclass(eq=False)
class Batch:
    """One command buffer, and the timestamps that it writes."""

    buffer: Any
    timestamps: Any
    written: int = _TIMESTAMPS
    """How many of them must be reset before its next use."""
    epoch: int = 0
    cost: float = 0.0
    launches: int = 0
    profiled: list[Step] = field(default_factory=list)


class Commands:
    def __init__(
        self, device: Any, adapter: Adapter, timelines: tuple[Timeline, Timeline], timestamp_bits: int, layout: Any
    ) -> None:
        self._device, self._adapter, self._layout = device, adapter, layout
        self.timeline, self.upload_timeline = timelines
        self._timestamp_mask = (1 << timestamp_bits) - 1
        self._bind_pipeline = device_function(device, "vkCmdBindPipeline")
        self._push = device_function(device, "vkCmdPushConstants")
        self._dispatch = device_function(device, "vkCmdDispatch")
        self._pipeline_barrier = device_function(device, "vkCmdPipelineBarrier")
        self._stamp = device_function(device, "vkCmdWriteTimestamp")
        self._compute = (vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.VK_SHADER_STAGE_COMPUTE_BIT)

        stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        writes = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
        accesses = writes | vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT

        def barrier(stages: int, writes: int, to_stages: int, to_accesses: int) -> tuple[Any, ...]:
            memory = vk.ffi.new("VkMemoryBarrier *", [vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER])
            memory.srcAccessMask, memory.dstAccessMask = writes, to_accesses
            return stages, to_stages, 0, 1, memory, 0, vk.ffi.NULL, 0, vk.ffi.NULL

        kernels, stores = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_ACCESS_SHADER_WRITE_BIT
        self._between_kernels = barrier(kernels, stores, kernels, stores | vk.VK_ACCESS_SHADER_READ_BIT)
        self._between_all = barrier(stages, writes, stages, accesses)
        self._closing = barrier(
            stages, writes, stages | vk.VK_PIPELINE_STAGE_HOST_BIT, accesses | vk.VK_ACCESS_HOST_READ_BIT
        )
        self._next_barrier = self._between_kernels
        self._ordered_for_copies = True

        self._ticks = vk.ffi.new("uint64_t[]", _TIMESTAMPS)

        self.epoch = 1
        self.finished = 0
        self._needed_uploads = 0
        self.lost: DeviceLost | None = None
        self.seconds_per_cost = _FIRST_GUESS.get(adapter.kind, 1e-11)
        self._slowest = 10 * self.seconds_per_cost
        self.timings: list[tuple[Step, float]] | None = None
        """While this is a list, each launch runs alone and adds its time."""
        self._spare: list[Batch] = []
        self._running: deque[Batch] = deque()
        self._bound: Any = None
        self._batch = self._begin()

    @property
    def waited(self) -> float:
        """The seconds that the host has spent waiting for the GPU so far."""
        return self.timeline.waited + self.upload_timeline.waited

    def barrier(self) -> None:
        self._pipeline_barrier(self._batch.buffer, *self._next_barrier)
        self._ordered_for_copies = self._next_barrier is self._between_all
        self._next_barrier = self._between_kernels
        self.epoch += 1

    def _room_for_copy(self, cost: float, *, always_after: bool = False) -> Any:
        """The barrier between kernels covers only the compute stage, so a copy gets full ones on both sides."""
        buffer = self._room_for(cost)
        if always_after or not self._ordered_for_copies:
            self._next_barrier = self._between_all
            self.barrier()
        self._next_barrier = self._between_all
        return buffer

    def dispatch(self, step: Step, addresses: list[int], first: int) -> int:
        """Records a kernel's workgroups from `first` on, as many as the grid and a watchdog allow. Returns the next."""
        groups, seconds = step.groups, step.cost * self.seconds_per_cost
        count = min(groups - first, self._adapter.max_groups)
        if seconds > LONGEST_DISPATCH:
            count = min(count, max(int(groups * LONGEST_DISPATCH / seconds), self._adapter.compute_units))
        if count:
            buffer = self._room_for(step.cost * count / groups)
            if step.pipeline is not self._bound:
                self._bound = step.pipeline
                self._bind_pipeline(buffer, self._compute[0], step.pipeline)
            arguments = step.packer.pack(*addresses, first, step.constants)
            self._push(buffer, self._layout, self._compute[1], 0, len(arguments), arguments)
            self._dispatch(buffer, count, 1, 1)
            if self.timings is not None:
                self._time(step)
        return first + count

    def copy(self, step: Step, source: Span, start: int, target: Span, to: int, nbytes: int) -> None:
        region = vk.ffi.new("VkBufferCopy *", [source.offset + start, target.offset + to, nbytes])
        vk.lib.vkCmdCopyBuffer(self._room_for_copy(step.cost), source.chunk.buffer, target.chunk.buffer, 1, region)
        if self.timings is not None:
            self._time(step)

    def write(self, span: Span, contents: bytes) -> None:
        """Fills a span with constants that travel in the command buffer itself."""
        buffer = self._room_for_copy(0.0, always_after=True)
        contents += bytes(-len(contents) % 4)
        for start in range(0, len(contents), _LARGEST_UPDATE):
            piece = contents[start : start + _LARGEST_UPDATE]
            vk.lib.vkCmdUpdateBuffer(buffer, span.chunk.buffer, span.offset + start, len(piece), piece)
        span.written = self.epoch

    def follow(self, ticket: int) -> None:
        """What is recorded from now on waits until the upload timeline has reached the ticket."""
        if ticket > self.guarded(self.upload_timeline.reached):
            self.submit()  # or what came before would wait too
        self._room_for(0.0)
        self._needed_uploads = max(self._needed_uploads, ticket)

    def keep_busy(self) -> None:
        """Submits what is recorded if the GPU is about to run out of work."""
        if self._batch.cost * self.seconds_per_cost >= _SHORTEST_BATCH:
            self._reclaim()
            if len(self._running) < 2:
                self.submit()

    def submit(self) -> None:
        batch = self._batch
        if not batch.launches:
            return
        self.check_alive()
        self._pipeline_barrier(batch.buffer, *self._closing)
        self._mark(batch, len(batch.profiled) + 1)
        batch.epoch = self.epoch
        self.send(self.timeline, batch.buffer, batch.epoch, self.upload_timeline, self._needed_uploads)
        self.epoch += 1
        self._running.append(batch)
        self._batch = self._begin()
        while len(self._running) > _MOST_BATCHES or (
            len(self._running) > 2
            and sum(batch.cost for batch in self._running) * self.seconds_per_cost > _MOST_OUTSTANDING
        ):
            self.wait(self._running[0].epoch)

    def send(self, timeline: Timeline, buffer: Any, value: int, other: Timeline, after: int) -> None:
        """Timeline.submit. After a failure of any kind, nobody knows any more which tensors are right."""
        try:
            timeline.submit(buffer, value, other, after)
        except VulkanError as error:
            self.lost = DeviceLost(*error.args)
        self.check_alive()

    def wait(self, epoch: int) -> None:
        """Returns once the GPU has finished all that was recorded up to an epoch."""
        if epoch <= self.finished:
            return
        if not self._running or epoch > self._running[-1].epoch:
            self.submit()
        if self._running:
            self.guarded(self.timeline.wait, epoch)
            self._reclaim()

    def close(self) -> None:
        vk.lib.vkDeviceWaitIdle(self._device)
        for batch in [self._batch, *self._running, *self._spare]:
            vk.vkDestroyQueryPool(self._device, batch.timestamps, None)
        self.timeline.close()
        self.upload_timeline.close()

    def check_alive(self) -> None:
        if self.lost:
            raise DeviceLost(*self.lost.args)

    def guarded(self, function: Any, *arguments: Any) -> Any:
        self.check_alive()
        try:
            return function(*arguments)
        except DeviceLost as error:
            self.lost = DeviceLost(*error.args)
            raise

    def _room_for(self, cost: float) -> Any:
        batch = self._batch
        if batch.launches >= _MOST_LAUNCHES or (batch.cost + cost) * self.seconds_per_cost > _LONGEST_BATCH:
            self.submit()
            batch = self._batch
        batch.cost += cost + _LAUNCH_COST
        batch.launches += 1
        return batch.buffer

    def _begin(self) -> Batch:
        if self._spare:
            batch = self._spare.pop()
        else:
            queries = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=_TIMESTAMPS)
            batch = Batch(self.timeline.new_buffer(), vk.vkCreateQueryPool(self._device, queries, None))
        self.timeline.begin(batch.buffer)
        self._bound, self._next_barrier, self._ordered_for_copies = None, self._between_kernels, True
        if self._timestamp_mask:
            vk.lib.vkCmdResetQueryPool(batch.buffer, batch.timestamps, 0, batch.written)
        self._mark(batch, 0)
        return batch

    def _mark(self, batch: Batch, query: int) -> None:
        if self._timestamp_mask:
            self._stamp(batch.buffer, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, batch.timestamps, query)

    def _time(self, step: Step) -> None:
        batch = self._batch
        self.barrier()
        batch.profiled.append(step)
        self._mark(batch, len(batch.profiled))

    def _reclaim(self) -> None:
        if self._running:
            self.finished = self.guarded(self.timeline.reached)
        while self._running and self._running[0].epoch <= self.finished:
            batch = self._running.popleft()
            if self._timestamp_mask and (batch.profiled or batch.cost * self.seconds_per_cost > _LONGEST_BATCH / 8):
                self._update_cost_model(batch)
            self._spare.append(Batch(batch.buffer, batch.timestamps, len(batch.profiled) + 2))

    def _update_cost_model(self, batch: Batch) -> None:
        count, ticks = len(batch.profiled) + 2, self._ticks
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        self.guarded(vk.vkGetQueryPoolResults, self._device, batch.timestamps, 0, count, 8 * count, ticks, 8, flags)
        period = self._adapter.timestamp_period
        spans = [(ticks[index + 1] - ticks[index] & self._timestamp_mask) * period for index in range(count - 1)]
        if self.timings is not None:
            self.timings += zip(batch.profiled, spans, strict=False)
        # The estimate rises at once and falls gradually, as underestimating a dispatch could trip the watchdog.
        measured = min(sum(spans) / batch.cost, self._slowest)
        self.seconds_per_cost = max(measured, 0.75 * self.seconds_per_cost + 0.25 * measured)
