"""An opened GPU. All state hangs from this object, so a second GPU is a second object."""

import threading

from .adapter import Adapter, extensions, handles
from .api import vk
from .commands import Commands
from .errors import DeviceLost
from .features import Features
from .heap import Heap
from .memory import Block, Pool
from .programs import Programs
from .queue import Queue
from .transfer import Transfers


class Device:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.lock = threading.RLock()
        physical = handles()[adapter.index]

        # A queue without graphics leaves the desktop responsive while we compute.
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
        family = min(
            (number for number, offered in enumerate(families) if offered.queueFlags & vk.VK_QUEUE_COMPUTE_BIT),
            key=lambda number: families[number].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT,
        )
        features = Features(extensions(physical))
        features.enable(adapter.features)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, queueCount=1, pQueuePriorities=[1.0])
        request = vk.VkDeviceCreateInfo(
            pNext=features.head, pQueueCreateInfos=[queue], ppEnabledExtensionNames=features.extensions
        )
        self._handle = vk.vkCreateDevice(physical, request, None)

        self.programs = Programs(self._handle, adapter)
        self.commands = Commands(
            self._handle, adapter, family, families[family].timestampValidBits, self.programs.layout
        )
        self.vram = Pool(Heap(self._handle, adapter, host=False), self.commands.wait)
        self.host = Pool(Heap(self._handle, adapter, host=True), self.commands.wait)
        self.queue = Queue(self.commands, self.programs, self.vram, self.host)
        self.transfers = Transfers(self.queue, self.commands, self.vram, self.host)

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
            vk.vkDestroyDevice(self._handle, None)
            self._handle = None
