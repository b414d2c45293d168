"""What a driver tells of a compiled pipeline, through VK_KHR_pipeline_executable_properties."""

from collections.abc import Mapping
from typing import Any

from .api import device_function, vk

# In each driver's words. Scratch memory also holds arrays that the compiler left whole, which are as slow as spills.
_SPILL_STATISTICS = {
    *("spilled vgprs", "scratch size"),  # RADV
    *("spills", "spill count", "scratch memory size"),  # ANV
    "slm size",  # NVK
    "scratchmemusageinbytes",  # AMD's own
}


def entries(device: Any, function: str, subject: Any, structure: str, kind: int) -> Any:
    """The array of `structure`, whose sType is `kind`, that one of the extension's functions fills."""
    query, count = device_function(device, function), vk.ffi.new("uint32_t *")
    query(device, vk.ffi.addressof(subject), count, vk.ffi.NULL)
    found = vk.ffi.new(f"{structure}[]", [[kind]] * count[0])
    query(device, vk.ffi.addressof(subject), count, found)
    return found


def statistics(device: Any, pipeline: Any) -> dict[str, float]:
    found = entries(
        device,
        "vkGetPipelineExecutableStatisticsKHR",
        vk.VkPipelineExecutableInfoKHR(pipeline=pipeline),
        "VkPipelineExecutableStatisticKHR",
        vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR,
    )
    return {
        vk.ffi.string(entry.name).decode(): getattr(entry.value, ("b32", "i64", "u64", "f64")[entry.format])
        for entry in found
    }


def spills(statistics: Mapping[str, float]) -> float:
    """Zero if there are none. Other amounts compare only with those of the same driver."""
    return sum(value for name, value in statistics.items() if name.lower() in _SPILL_STATISTICS)
