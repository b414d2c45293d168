"""The launch queue: fusion, lazy allocation and barriers, between the operators and the command buffers.

A launch passes through two stages. While *pending* it waits for later launches, so that it can be fused with its
consumer. Once *decided* it waits for its pipeline to compile. Then its blocks get memory, and it is recorded into a
command buffer. Order is never changed, except that a fused producer runs in its consumer's place.
"""

import contextlib
import itertools
import struct
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import ClassVar

from .capture import active, refuse
from .commands import Commands
from .errors import DeviceLost, OutOfDeviceMemory, OutOfHostMemory, VulkanError
from .launch import Arrival, Copy, Launch, Step
from .memory import Block, Pool, Span
from .programs import Programs

_LOOKAHEAD = 24  # launches that stay pending; Python has freed most intermediates by the time 24 more are queued
_BURST = 16  # launches decided at a time, which spreads the cost of entering _advance
_REACH = 16  # launches that are searched for a producer's consumer
_MOST_UNCOMPILED = 4096  # decided launches at which Python stops running ahead, and waits for the compiler threads

PlannedStep = tuple[Step, list[int], list[tuple[int, int]]]
"""A step, the operator's slot for each of its own, and the same slots again with a byte offset."""


class Queue:
    """Not thread-safe: callers hold the device's lock."""

    poll: ClassVar[Callable[[], object] | None] = None
    """Called after each submission to any device, in the middle of a long kernel too. It may raise to interrupt."""

    def __init__(self, commands: Commands, programs: Programs, vram: Pool, host: Pool) -> None:
        self._commands, self._programs, self._vram, self._host = commands, programs, vram, host
        self._pending: deque[Launch] = deque()
        self._decided: deque[Launch] = deque()
        self._number = self._polled = 0
        self._interrupted = False
        self.fusing = True
        self.launched: Counter[str] = Counter()
        self.spilled = self.replayed = 0

    def push(self, step: Step, blocks: list[Block], offsets: list[int], fusible: bool = True) -> None:
        self._append(step, blocks, offsets, fusible)
        self._keep_moving()

    def push_plan(self, steps: Iterable[PlannedStep], blocks: list[Block], offsets: list[int]) -> None:
        """Queues all steps of an operator before any is decided.

        No tensor keeps a scratch buffer alive, so its writer would be taken for dead code until its readers are queued.
        """
        for step, slots, shifts in steps:
            self._append(step, [blocks[slot] for slot in slots], [offsets[slot] + by for slot, by in shifts], True)
        self._keep_moving()

    def flush(self) -> None:
        """Records and submits everything."""
        if self._interrupted:
            self._interrupted = False
            self._drop_dead_launches()
        self._advance(keep=0)
        self._commands.submit()

    def is_queued(self, block: Block) -> bool:
        """Whether a launch that is not yet recorded may touch the block."""
        return block.last_use > 0 and bool(self._pending or self._decided)

    def promised(self) -> int:
        """The most memory that queued launches can still claim."""
        launches = itertools.chain(self._decided, self._pending)
        return sum(
            block.nbytes for block in {block for launch in launches for block in launch.blocks if not block.span}
        )

    def bind(self, block: Block) -> Span:
        """Gives a block its memory: VRAM or, failing that, the host's."""
        try:
            span = self._vram.allocate(block.nbytes)
        except OutOfDeviceMemory:
            try:
                span = self._host.allocate(block.nbytes)
            except OutOfDeviceMemory as error:
                raise OutOfHostMemory(
                    f"Neither VRAM nor host memory holds {block.nbytes} more bytes. {error}"
                ) from None
            self.spilled += block.nbytes
        block.span = span
        if block.contents is not None:
            self._commands.write(span, block.contents)
        return span

    def prepare(self, step: Step) -> None:
        """Starts to compile a step."""
        code = step.code()
        step.shader, step.constants = code.shader, code.constants
        step.overflow = Block(len(code.overflow), contents=code.overflow) if code.overflow else None
        step.packer = struct.Struct(f"<{step.slots + bool(code.overflow)}QI{len(code.constants)}s")
        step.compilation = self._programs.request(code.shader)

    def abandon(self, error: Exception) -> None:
        """Drops all queued work, and marks what it would have written so that nobody reads garbage."""
        for launch in itertools.chain(self._decided, self._pending):
            if isinstance(launch.step, Arrival):
                with contextlib.suppress(DeviceLost):  # its memory is about to be reused
                    self._commands.guarded(self._commands.upload_timeline.wait, launch.step.ticket)
            for block in launch.blocks[-launch.step.writes :]:
                block.form = type(error)(*error.args)
        self._interrupted = False
        self._decided.clear()
        self._pending.clear()

    def _append(self, step: Step, blocks: list[Block], offsets: list[int], fusible: bool) -> None:
        self._number = number = self._number + 1
        for block in blocks:
            block.last_use = number
        if (capture := active.capture) and capture.queue is not self:
            refuse("it computes on two devices")
        self._pending.append(Launch(step, blocks, offsets, number, fusible, capture))

    def _keep_moving(self) -> None:
        """After an interruption the queue rests until the next flush, by when the caller has freed its tensors."""
        if len(self._pending) >= _LOOKAHEAD + _BURST and not self._interrupted:
            self._advance(keep=_LOOKAHEAD)
            self._commands.keep_busy()

    def _advance(self, keep: int) -> None:
        """Decides all pending launches but the last `keep`, and records those whose pipelines are ready."""
        pending, decided, timeline = self._pending, self._decided, self._commands.timeline
        try:
            self._commands.check_alive()
            while len(pending) > keep:
                launch = pending[0]
                step = launch.step
                if not (step.producer and launch.fusible and self.fusing and self._eliminate(launch)):
                    if not step.ready and step.compilation is None:
                        self.prepare(step)
                    decided.append(launch)
                pending.popleft()
            while decided:
                launch = decided[0]
                if not launch.step.ready and not self._await(launch.step, keep == 0 or len(decided) > _MOST_UNCOMPILED):
                    return
                self._record(launch)
                if launch.next_group >= launch.step.groups:
                    decided.popleft()
                if timeline.submitted != self._polled:
                    self._poll()
        except VulkanError as error:
            self.abandon(error)
            raise

    def _poll(self) -> None:
        self._polled = self._commands.timeline.submitted
        try:
            if Queue.poll:
                Queue.poll()
        except BaseException:
            self._interrupted = True
            latest = self._pending or self._decided
            if latest and isinstance(latest[-1].step, Copy) and latest[-1].blocks[-1].form is None:
                latest.pop()  # a download into a staging page, which nobody waits for any more
            raise

    def _drop_dead_launches(self) -> None:
        """Keeps only what a live block depends on. After an interruption that is little, such as changes to weights."""
        needed: set[Block] = set()
        for stage in (self._pending, self._decided):
            launches = list(stage)
            stage.clear()
            for launch in reversed(launches):
                step = launch.step
                if isinstance(step, Arrival) or any(b.alive or b in needed for b in launch.blocks[-step.writes :]):
                    stage.appendleft(launch)
                    needed.update(launch.blocks)
                else:
                    for block in launch.blocks[-step.writes :]:  # which a cache of quantised inputs may still name
                        block.form = VulkanError("The work that would have computed this was interrupted.")

    def _await(self, step: Step, must: bool) -> bool:
        """Returns whether the step's pipeline is compiled, waiting for it only if it `must`."""
        assert step.compilation is not None
        if not step.compilation.done():
            if not must:
                return False
            self._commands.submit()
        try:
            step.pipeline = step.compilation.result()
        except VulkanError as error:
            failure = type(error)(f"{step.label}: {error}")
            failure.kind = step.kind
            raise failure from None
        step.ready = True
        return True

    def _eliminate(self, producer: Launch) -> bool:
        """Removes the oldest pending launch, as dead code or by fusing it into its consumer. Returns whether it did.

        Fusion turns `t = f(a); u = g(t, b)` into `u = g(f(a), b)`, with `g` as the epilogue of `f`. So `f` runs later
        than it was queued, and `t` is never stored. That is safe under four rules. Aliasing is judged by whole
        blocks, so two views of one tensor count as overlapping even where they do not.

        1. Nothing overwrites an input of `f` before `f` has read it: no launch in between, and not `g` either, whose
           workgroups could store `u` while others still read `a`. The exception is an in-place chain such as
           `a.mul_(2).add_(1)`, where `a`, `t` and `u` are the same elements and a thread reads only what it writes.
        2. `g` is the first launch after `f` to touch `t`, and is elementwise.
        3. Nobody misses the stored `t`: `g` overwrites it, or it is dead after `g`, in that no tensor refers to it
           and no later launch does.
        4. Wherever `g` names the block of `t`, it means exactly the elements that `f` wrote, in the same order. The
           offset is checked here, and the shape, strides and dtype by Step.fuse.
        """
        result = producer.blocks[-1]
        if result.last_use == producer.number:
            # No queued launch reads it. Only elementwise launches are dropped: others may report a bad index.
            return producer.step.pointwise and not result.alive
        inputs = producer.blocks[:-1]
        for consumer in itertools.islice(self._pending, 1, _REACH):
            blocks, step = consumer.blocks, consumer.step
            overwrites = blocks[-1] in inputs and blocks[-1] is not result
            if overwrites or (step.writes > 1 and any(block in inputs for block in blocks[-step.writes :])):
                return False  # rule 1
            if result in blocks:
                break
        else:
            return False
        if not step.pointwise or (blocks[-1] is not result and (result.alive or result.last_use != consumer.number)):
            return False  # rules 2 and 3
        slots = tuple([slot for slot, block in enumerate(blocks) if block is result])
        for slot in slots:
            if consumer.offsets[slot] != producer.offsets[-1]:
                return False  # rule 4
        if consumer.capture is not producer.capture or (fusion := producer.step.fuse(step, slots)) is None:
            return False
        consumer.step, kept = fusion
        consumer.blocks = inputs + [blocks[slot] for slot in kept]
        consumer.offsets = producer.offsets[:-1] + [consumer.offsets[slot] for slot in kept]
        return True

    def _record(self, launch: Launch) -> None:
        """Records a launch or, if it is split into several dispatches, the next of them."""
        step, commands = launch.step, self._commands
        spans = [block.span or self.bind(block) for block in launch.blocks]
        addresses = [span.address + offset for span, offset in zip(spans, launch.offsets)]  # noqa: B905
        targets = spans[-step.writes :]
        if step.overflow:
            spans.append(step.overflow.span or self.bind(step.overflow))
            addresses.append(spans[-1].address)

        # A barrier is due for read-after-write, write-after-write or write-after-read since the last one.
        epoch = commands.epoch
        for span in () if launch.next_group else spans:
            if span.written == epoch or (span.read == epoch and span in targets):
                commands.barrier()
                break
        if isinstance(step, Arrival):
            commands.follow(step.ticket)
        elif isinstance(step, Copy):
            commands.copy(step, spans[0], launch.offsets[0], spans[1], launch.offsets[1], step.nbytes)
        else:
            if not launch.next_group:
                self.launched[step.kind] += 1
                if launch.capture:
                    launch.capture.add(launch)
            launch.next_group = commands.dispatch(step, addresses, launch.next_group)
        epoch = commands.epoch
        for span in spans:
            span.read = epoch
        for span in targets:
            span.written = epoch
