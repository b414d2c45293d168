"""One of the GPU's queues, with a pool of command buffers and a semaphore that counts what it has finished."""

import time
from typing import Any

from .api import chain, vk


class Timeline:
    def __init__(self, device: Any, family: int, index: int) -> None:
        self._device = device
        self._queue = vk.vkGetDeviceQueue(device, family, index)
        resettable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        self._pool = vk.vkCreateCommandPool(
            device, vk.VkCommandPoolCreateInfo(flags=resettable, queueFamilyIndex=family), None
        )
        counting = vk.VkSemaphoreTypeCreateInfo(semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = vk.vkCreateSemaphore(device, chain(vk.VkSemaphoreCreateInfo(), counting), None)

        # Every call reuses these structures, as building one takes longer than the call.
        self._value, self._their_value = vk.ffi.new("uint64_t[1]"), vk.ffi.new("uint64_t[1]")
        self._buffers, self._theirs = vk.ffi.new("VkCommandBuffer[1]"), vk.ffi.new("VkSemaphore[1]")
        self._values = vk.VkTimelineSemaphoreSubmitInfo(
            waitSemaphoreValueCount=1,
            pWaitSemaphoreValues=self._their_value,
            signalSemaphoreValueCount=1,
            pSignalSemaphoreValues=self._value,
        )
        submission = vk.VkSubmitInfo(
            waitSemaphoreCount=1,
            pWaitSemaphores=self._theirs,
            pWaitDstStageMask=[vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT],
            commandBufferCount=1,
            pCommandBuffers=self._buffers,
            pSignalSemaphores=[self._semaphore],
        )
        self._structures = (
            chain(submission, self._values),
            vk.VkSemaphoreWaitInfo(semaphoreCount=1, pSemaphores=[self._semaphore], pValues=self._value),
            vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT),
        )
        self._submission, self._waiting, self._beginning = map(vk.ffi.addressof, self._structures)
        self.submitted = 0
        """The value that it reaches when all that it has been given is done."""
        self.waited = 0.0

    def new_buffer(self) -> Any:
        request = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        return vk.vkAllocateCommandBuffers(self._device, request)[0]

    def begin(self, buffer: Any) -> None:
        vk.vkBeginCommandBuffer(buffer, self._beginning)

    def submit(self, buffer: Any, value: int, other: "Timeline", after: int) -> None:
        """Runs the buffer once the other has reached `after`, and then reaches `value`.

        Only what is already submitted is waited for, so the two may share one queue.
        """
        self._buffers[0], self._value[0] = buffer, value
        self._theirs[0], self._their_value[0] = other._semaphore, min(after, other.submitted)
        vk.vkEndCommandBuffer(buffer)
        vk.vkQueueSubmit(self._queue, 1, self._submission, None)
        self.submitted = value

    def reached(self) -> int:
        return vk.vkGetSemaphoreCounterValue(self._device, self._semaphore)

    def wait(self, value: int) -> None:
        self._value[0] = min(value, self.submitted)
        start = time.perf_counter()
        vk.vkWaitSemaphores(self._device, self._waiting, 2**64 - 1)
        self.waited += time.perf_counter() - start

    def close(self) -> None:
        vk.vkDestroyCommandPool(self._device, self._pool, None)
        vk.vkDestroySemaphore(self._device, self._semaphore, None)
