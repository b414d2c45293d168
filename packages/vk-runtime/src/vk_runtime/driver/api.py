"""The Vulkan API, loaded at first use, with failures turned into our exceptions."""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .errors import DeviceLost, OutOfDeviceMemory, OutOfHostMemory, VulkanError, VulkanUnavailable

NO_DRIVER = (
    "No Vulkan driver was found. Install your GPU's (on Linux, Mesa's Vulkan drivers for AMD and Intel) "
    "and, in a container, pass the GPU in with --device /dev/dri or --gpus all."
)
_FAILURES: dict[str, tuple[type[VulkanError], str]] = {
    "VkErrorOutOfHostMemory": (OutOfHostMemory, "The computer is out of memory. Close other programs or add swap."),
    "VkErrorOutOfDeviceMemory": (OutOfDeviceMemory, "The GPU is out of memory."),
    "VkErrorDeviceLost": (DeviceLost, "The driver reset the GPU, and its tensors are gone. Call torch.vk.reset()."),
    "VkErrorIncompatibleDriver": (VulkanUnavailable, NO_DRIVER),
}
_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_messages: list[str] = []


@functools.cache
def _package() -> ModuleType:
    try:
        return importlib.import_module("vulkan")
    except OSError as error:
        raise VulkanUnavailable(
            "The Vulkan loader was not found. Install it (libvulkan1 or vulkan-loader; on Windows, the GPU's driver)."
        ) from error


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (_package().VkError, _package().VkException) as error:
            status = type(error).__name__
            exception, text = _FAILURES.get(status, (VulkanError, "A Vulkan call failed."))
            raise exception(f"{text} ({function.__name__}: {status})") from None

    return call


class _Bindings:
    """The `vulkan` package. Importing it needs the loader, which a machine may lack."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(_package(), name)
        setattr(self, name, _checked(value) if name.startswith("vk") else value)
        return getattr(self, name)


vk = _Bindings()


def device_function(device: Any, name: str) -> Callable[..., Any]:
    """A bare function pointer, for calls too frequent to pay for the package's argument conversion."""
    return vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device, name.encode()))


def chain(*structures: Any) -> Any:
    """Links structures through pNext and returns the first. The caller keeps them all alive."""
    following = vk.ffi.NULL
    for structure in reversed(structures):
        pointer = structure if vk.ffi.typeof(structure).kind == "array" else vk.ffi.addressof(structure)
        header = vk.ffi.cast("VkBaseOutStructure *", pointer)
        header.pNext, following = following, header
    return structures[0]


def _remember(severity: int, kind: int, data: Any, user: Any) -> int:
    _messages.append(vk.ffi.string(data.pMessage).decode(errors="replace"))
    return 0


@functools.cache
def instance() -> Any:
    """The process's one Vulkan instance."""
    validate = os.environ.get("VKRT_VALIDATE") == "1"
    offered = {extension.extensionName for extension in vk.vkEnumerateInstanceExtensionProperties(None)}
    portability = offered & {"VK_KHR_portability_enumeration"}
    application = vk.VkApplicationInfo(pApplicationName="vk_runtime", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0))
    request = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
        pApplicationInfo=application,
        ppEnabledLayerNames=[_VALIDATION_LAYER] * validate,
        ppEnabledExtensionNames=[*portability, *["VK_EXT_debug_utils"] * validate],
    )
    handle = vk.vkCreateInstance(request, None)
    if validate:
        listener = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
            pfnUserCallback=_remember,
        )
        vk.vkGetInstanceProcAddr(handle, "vkCreateDebugUtilsMessengerEXT")(handle, listener, None)
    return handle


def validation_messages() -> list[str]:
    """What the validation layer has said so far. VKRT_VALIDATE=1 turns it on."""
    return list(_messages)
