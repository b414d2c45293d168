"""A PyTorch device on Vulkan. Importing this registers torch.device("vk") and torch.vk; Vulkan starts at first use."""

from . import calibration, tuning
from .backend import compatibility, devices, module, operators, private, statistics
from .backend.cuda_alias import alias_cuda
from .backend.devices import interruptible
from .backend.graph import Graph, capture
from .backend.operators.attention import int8_attention
from .backend.profile import profile
from .driver.adapter import Adapter
from .driver.api import validation_messages
from .driver.errors import DeviceLost, OutOfHostMemory, VulkanError, VulkanUnavailable
from .driver.selection import adapters

private.register_device(devices.NAME, module)
compatibility.install()

__all__ = [
    "Adapter",
    "DeviceLost",
    "Graph",
    "OutOfHostMemory",
    "VulkanError",
    "VulkanUnavailable",
    "adapters",
    "alias_cuda",
    "calibration",
    "capture",
    "int8_attention",
    "interruptible",
    "operators",
    "profile",
    "statistics",
    "tuning",
    "validation_messages",
]
