"""What can go wrong, as exceptions that callers can tell apart."""


class VulkanError(RuntimeError):
    """A Vulkan call or a kernel's compilation failed."""

    kind: str | None = None
    """The kind of kernel at fault, where that is known."""


class VulkanUnavailable(VulkanError):
    """No usable device. The message names the cause and the remedy."""


class DeviceLost(VulkanError):
    """The driver reset the GPU. Every tensor on it is gone."""


class OutOfDeviceMemory(VulkanError):
    """The card's memory is full."""


class OutOfHostMemory(VulkanError, MemoryError):
    """The computer's memory is full. Freeing VRAM would not help."""
