"""The Vulkan features that we use: one table, read to query a GPU and again to open it."""

from dataclasses import dataclass
from typing import Any

from .api import chain, vk


@dataclass(frozen=True)
class Group:
    """The features of one structure."""

    structure: str | int
    """Its name; or, where the bindings predate it, its sType, and then `members` are its leading fields in order."""
    members: tuple[str, ...]
    extension: str | None = None


GROUPS = [
    Group("VkPhysicalDeviceFeatures2", ("shaderInt64", "shaderInt16", "shaderFloat64")),
    Group("VkPhysicalDeviceVulkan11Features", ("storageBuffer16BitAccess",)),
    Group(
        "VkPhysicalDeviceVulkan12Features",
        (
            "bufferDeviceAddress",
            "storageBuffer8BitAccess",
            "timelineSemaphore",
            "shaderFloat16",
            "shaderInt8",
            "vulkanMemoryModel",
            "vulkanMemoryModelDeviceScope",
        ),
    ),
    Group(
        "VkPhysicalDeviceSubgroupSizeControlFeatures",
        ("subgroupSizeControl", "computeFullSubgroups"),
        "VK_EXT_subgroup_size_control",
    ),
    Group(
        "VkPhysicalDeviceShaderIntegerDotProductFeatures",
        ("shaderIntegerDotProduct",),
        "VK_KHR_shader_integer_dot_product",
    ),
    Group("VkPhysicalDeviceCooperativeMatrixFeaturesKHR", ("cooperativeMatrix",), "VK_KHR_cooperative_matrix"),
    Group(
        "VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR",
        ("pipelineExecutableInfo",),
        "VK_KHR_pipeline_executable_properties",
    ),
    Group(
        1000141000,
        ("shaderBFloat16Type", "shaderBFloat16DotProduct", "shaderBFloat16CooperativeMatrix"),
        "VK_KHR_shader_bfloat16",
    ),
    Group(1000673000, ("shaderMixedFloatDotProductFloat16AccFloat32",), "VK_VALVE_shader_mixed_float_dot_product"),
]
REQUIRED = (
    "bufferDeviceAddress",
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
    "timelineSemaphore",
    "shaderInt64",
)
_PLAIN_EXTENSIONS = {"VK_EXT_memory_budget", "VK_KHR_portability_subset"}
_HEADER_WORDS = 4  # sType, padding and pNext


class Features:
    """A chain of feature structures, for the extensions that a GPU offers."""

    def __init__(self, offered: set[str]) -> None:
        groups = [group for group in GROUPS if group.extension is None or group.extension in offered]
        self.extensions = sorted({group.extension for group in groups if group.extension} | _PLAIN_EXTENSIONS & offered)
        self._structures = []
        self._flags: dict[str, Any] = {}
        for group in groups:
            if isinstance(group.structure, int):
                structure = vk.ffi.new("uint32_t[16]", [group.structure])
                flags = [structure + _HEADER_WORDS + position for position in range(len(group.members))]
            else:
                structure = getattr(vk, group.structure)()
                holder = getattr(structure, "features", structure)
                flags = [vk.ffi.addressof(holder, member) for member in group.members]
            self._structures.append(structure)
            self._flags.update(zip(group.members, flags, strict=True))
        self.head = chain(*self._structures)

    def query(self, handle: Any) -> frozenset[str]:
        vk.vkGetPhysicalDeviceFeatures2(handle, self.head)
        return frozenset(name for name, flag in self._flags.items() if flag[0])

    def enable(self, names: frozenset[str]) -> None:
        for name in names:
            self._flags[name][0] = 1
