"""An opened GPU. All state hangs from this object, so a second GPU is a second object."""

import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .adapter import Adapter, extensions, handles
from .api import vk
from .commands import Commands
from .errors import DeviceLost
from .features import Features
from .heap import Heap
from .memory import Block, Pool
from .programs import Programs
from .queue import Queue
from .timeline import Timeline
from .transfer import READBACK_BYTES, Transfers

_HOST_CHUNK = 32 << 20  # the driver pins and clears all of a chunk, which takes long


def _choose_queues(families: Sequence[Any]) -> tuple[tuple[int, int], tuple[int, int]]:
    """(family, index) for computing and for uploading: a copy engine, else a second queue, else the same one."""
    flags = {number: family.queueFlags for number, family in enumerate(families)}
    # A queue without graphics leaves the desktop responsive while we compute.
    computing = min(
        (number for number in flags if flags[number] & vk.VK_QUEUE_COMPUTE_BIT),
        key=lambda number: flags[number] & vk.VK_QUEUE_GRAPHICS_BIT,
    )
    copy_engines = (
        (number, 0) for number in flags if flags[number] & ~vk.VK_QUEUE_SPARSE_BINDING_BIT == vk.VK_QUEUE_TRANSFER_BIT
    )
    return (computing, 0), next(copy_engines, (computing, min(1, families[computing].queueCount - 1)))


class Device:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.lock = threading.RLock()
        physical = handles()[adapter.index]

        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
        computing, uploading = _choose_queues(families)
        features = Features(extensions(physical))
        features.enable(adapter.features)
        counts = Counter(family for family, _ in {computing, uploading})
        queues = [
            vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, queueCount=count, pQueuePriorities=[1.0] * count)
            for family, count in counts.items()
        ]
        request = vk.VkDeviceCreateInfo(
            pNext=features.head, pQueueCreateInfos=queues, ppEnabledExtensionNames=features.extensions
        )
        self._handle = vk.vkCreateDevice(physical, request, None)

        self.programs = Programs(self._handle, adapter)
        timelines = Timeline(self._handle, *computing), Timeline(self._handle, *uploading)
        timestamp_bits = families[computing[0]].timestampValidBits
        self.commands = Commands(self._handle, adapter, timelines, timestamp_bits, self.programs.layout)
        self.vram = Pool(Heap(self._handle, adapter, list(counts), "tensors"), self.commands.wait)
        self.host = Pool(Heap(self._handle, adapter, list(counts), "host"), self.commands.wait, _HOST_CHUNK)
        self.readback = Pool(Heap(self._handle, adapter, list(counts), "readback"), self.commands.wait, READBACK_BYTES)
        self.queue = Queue(self.commands, self.programs, self.vram, self.host)
        self.transfers = Transfers(self.queue, self.commands, self.vram, self.host, self.readback)

        self.fault = Block(4, alive=True)
        """A word of host memory that a kernel sets when it meets an index out of range."""
        self.fault.span = self.host.allocate(4)
        self._fault_word = self.fault.span.window(0, 4).cast("I")
        self._fault_word[0] = 0

    def check(self) -> None:
        """Raises what kernels have reported since the last check."""
        self.commands.check_alive()
        if self._fault_word[0]:
            self._fault_word[0] = 0
            raise IndexError(f"An index was out of range in an earlier operation on {self.adapter.name}.")

    def synchronize(self) -> None:
        with self.lock:
            self.queue.flush()
            self.commands.wait(self.commands.epoch)
            self.check()

    def empty_cache(self) -> None:
        with self.lock:
            if not self.commands.lost:
                self.queue.flush()
                self.transfers.release()
                self.vram.trim()
                self.host.trim()

    def close(self) -> None:
        """Frees everything. Any later use raises DeviceLost."""
        with self.lock:
            if self._handle is None:
                return
            self.commands.lost = DeviceLost("This tensor was on a device that has since been reset.")
            self.queue.abandon(self.commands.lost)
            self.commands.close()
            self.programs.close()
            self.vram.close()
            self.host.close()
            self.readback.close()
            vk.vkDestroyDevice(self._handle, None)
            self._handle = None
