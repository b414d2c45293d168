"""What each GPU reports, reduced to what kernels and users need to know."""

import functools
import os
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import memory_types
from .api import NO_DRIVER, chain, instance, vk
from .errors import VulkanError, VulkanUnavailable
from .features import REQUIRED, Features

_KINDS = {0: "other", 1: "integrated", 2: "discrete", 3: "virtual", 4: "cpu"}
_DRIVERS = {
    1: "amd",
    2: "amdvlk",
    3: "radv",
    4: "nvidia",
    5: "intel",
    6: "anv",
    13: "llvmpipe",
    14: "moltenvk",
    23: "dzn",
    24: "nvk",
}
_COMPONENT_BFLOAT16 = 1000141000
_MATRIX_FEATURES = {
    "cooperativeMatrix",
    "shaderFloat16",
    "vulkanMemoryModel",
    "subgroupSizeControl",
    "computeFullSubgroups",
}
_ASSUMED_COMPUTE_UNITS = 32  # Intel and Apple do not report theirs


class MatrixShape(NamedTuple):
    """One cooperative multiply: A is m x k, and B is k x n."""

    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Adapter:
    """A GPU as one driver presents it."""

    index: int
    name: str
    kind: str
    vendor_id: int
    device_id: int
    driver: str
    driver_info: str
    api_version: str
    missing: tuple[str, ...]
    """Required features that it lacks. The fields below mean something only when there are none."""
    mesa: tuple[int, ...] = ()
    """The release of Mesa that the driver is part of, if it is."""
    faster_driver: str = ""
    """For the user: which driver would be faster on this GPU, and why."""
    total_memory: int = 0
    has_memory_budget: bool = False
    unified_memory: bool = False
    max_allocation: int = 0
    max_groups: int = 0
    max_threads: int = 0
    push_bytes: int = 0
    shared_memory: int = 0
    shared_memory_budget: int = 1 << 20
    """The most that a workgroup should take, where more would leave it alone on a compute unit."""
    compute_units: int = 0
    accumulators_per_thread: int = 64
    """Accumulator registers per thread before the compiler spills, or too few subgroups fit to hide latency."""
    subgroup_size: int = 0
    min_subgroup_size: int = 0
    matrix_subgroup_size: int = 0
    matrix_shape: MatrixShape | None = None
    bf16_matrix: bool = False
    int8_matrix_shape: MatrixShape | None = None
    transposing_loads: bool = False
    """A matrix loads from shared memory as fast by rows as by columns."""
    loads_fragments_by_lane: bool = False
    """Our kernels load fragments themselves, in the layout of AMD's matrix cores."""
    copies_carried_matrices: bool = False
    """An accumulator that a loop carries takes its registers twice."""
    rounds_to_bf16: bool = False
    """Conversion to bf16 is known to round. Vulkan lets it truncate, as RDNA4 does."""
    subgroup_barriers: bool = True
    fp16_arithmetic: bool = False
    splits_fp16_pairs: bool = False
    """Arithmetic on two fp16 values takes two instructions."""
    fp16_rounding: bool = False
    """Conversion to fp16 can be told to round to even."""
    fp16_subnormals: bool = False
    fp16_dot: bool = False
    """One instruction adds two fp16 products to an fp32 sum."""
    int8_dot: bool = False
    """One instruction adds four int8 products to an int32 sum."""
    mixed_sign_dot: bool = False
    """It also multiplies signed bytes by unsigned ones. On AMD that came with the matrix cores."""
    slow_integer_conversion: bool = False
    """An integer becomes a float at a fraction of the speed at which fp16 does."""
    float64: bool = False
    keeps_non_finite: bool = False
    reports_spills: bool = False
    timestamp_period: float = 0.0
    cache_key: str = ""
    baseline: bool = False
    features: frozenset[str] = field(default=frozenset(), repr=False)

    @property
    def packed_fp16(self) -> bool:
        return self.fp16_arithmetic and not self.splits_fp16_pairs

    @property
    def few_registers(self) -> bool:
        return self.accumulators_per_thread < Adapter.accumulators_per_thread

    @property
    def tier(self) -> str:
        return "matrix" if self.matrix_shape else "baseline" if self.baseline else "portable"


@functools.cache
def handles() -> list[Any]:
    """The physical devices, by adapter index."""
    loader = instance()
    try:
        return list(vk.vkEnumeratePhysicalDevices(loader))
    except VulkanError as error:
        raise VulkanUnavailable(NO_DRIVER) from error


def extensions(handle: Any) -> set[str]:
    return {extension.extensionName for extension in vk.vkEnumerateDeviceExtensionProperties(handle, None)}


def _text(characters: Any) -> str:
    return vk.ffi.string(characters).decode(errors="replace")


def _matrix_shapes(handle: Any, component: int, accumulator: int) -> set[MatrixShape]:
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"  # the package's wrapper of it leaves sType unset
    bare = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance(), name.encode()))
    count = vk.ffi.new("uint32_t *")
    bare(handle, count, vk.ffi.NULL)
    entries = vk.ffi.new(
        "VkCooperativeMatrixPropertiesKHR[]", [[vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR]] * count[0]
    )
    bare(handle, count, entries)
    return {
        MatrixShape(entry.MSize, entry.NSize, entry.KSize)
        for entry in entries
        if entry.AType == entry.BType == component
        and entry.CType == entry.ResultType == accumulator
        and not entry.saturatingAccumulation
        and entry.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and {entry.MSize, entry.NSize} <= {8, 16}
    }


def describe(index: int) -> Adapter:
    """Queries one physical device."""
    handle = handles()[index]
    offered = extensions(handle)
    general = vk.VkPhysicalDeviceProperties2()
    vk.vkGetPhysicalDeviceProperties2(handle, general)
    core, limits = general.properties, general.properties.limits
    version = (core.apiVersion >> 22 & 127, core.apiVersion >> 12 & 1023, core.apiVersion & 4095)
    identity = functools.partial(
        Adapter,
        index=index,
        name=_text(core.deviceName),
        kind=_KINDS[core.deviceType],
        vendor_id=core.vendorID,
        device_id=core.deviceID,
        api_version=".".join(map(str, version)),
    )
    if version < (1, 2):
        return identity(driver="unknown", driver_info="", missing=("Vulkan 1.2",))

    one, two = vk.VkPhysicalDeviceVulkan11Properties(), vk.VkPhysicalDeviceVulkan12Properties()
    optional = {
        "VK_EXT_subgroup_size_control": (sizes := vk.VkPhysicalDeviceSubgroupSizeControlProperties()),
        "VK_KHR_maintenance4": (buffers := vk.VkPhysicalDeviceMaintenance4Properties()),
        "VK_KHR_shader_integer_dot_product": (dots := vk.VkPhysicalDeviceShaderIntegerDotProductProperties()),
        "VK_AMD_shader_core_properties2": (amd := vk.VkPhysicalDeviceShaderCoreProperties2AMD()),
        "VK_NV_shader_sm_builtins": (nvidia := vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV()),
    }
    vk.vkGetPhysicalDeviceProperties2(
        handle, chain(general, one, two, *(structure for name, structure in optional.items() if name in offered))
    )
    features = Features(offered).query(handle)

    shape = int8_shape = None
    if features >= _MATRIX_FEATURES and sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
        shapes = _matrix_shapes(handle, vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR)
        shape = max(shapes, key=lambda shape: (shape.n == shape.k, shape), default=None)  # attention needs n == k
        if "shaderInt8" in features:
            shapes = _matrix_shapes(handle, vk.VK_COMPONENT_TYPE_SINT8_KHR, vk.VK_COMPONENT_TYPE_SINT32_KHR)
            int8_shape = max(shapes, default=None)
    release = re.match(r"Mesa (\d+\.\d+\.\d+)", _text(two.driverInfo))
    software = _KINDS[core.deviceType] == "cpu"
    unified = software or _KINDS[core.deviceType] == "integrated"
    return identity(
        driver=_DRIVERS.get(two.driverID, _text(two.driverName)),
        driver_info=_text(two.driverInfo),
        mesa=tuple(map(int, release[1].split("."))) if release else (),
        missing=tuple(name for name in REQUIRED if name not in features),
        total_memory=sum(each.heap_size for each in memory_types.for_tensors(memory_types.offered(handle), unified)),
        has_memory_budget="VK_EXT_memory_budget" in offered,
        unified_memory=unified,
        max_allocation=min(one.maxMemoryAllocationSize, buffers.maxBufferSize or one.maxMemoryAllocationSize),
        max_groups=limits.maxComputeWorkGroupCount[0],
        max_threads=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        push_bytes=min(limits.maxPushConstantsSize, 256),
        shared_memory=limits.maxComputeSharedMemorySize,
        compute_units=amd.activeComputeUnitCount
        or nvidia.shaderSMCount
        or (software and os.cpu_count())
        or _ASSUMED_COMPUTE_UNITS,
        subgroup_size=one.subgroupSize,
        min_subgroup_size=sizes.minSubgroupSize or one.subgroupSize,
        matrix_subgroup_size=min(max(32, sizes.minSubgroupSize), sizes.maxSubgroupSize),
        matrix_shape=shape,
        bf16_matrix=shape is not None
        and "shaderBFloat16CooperativeMatrix" in features
        and shape in _matrix_shapes(handle, _COMPONENT_BFLOAT16, vk.VK_COMPONENT_TYPE_FLOAT32_KHR),
        int8_matrix_shape=int8_shape,
        fp16_arithmetic="shaderFloat16" in features,
        fp16_rounding="shaderFloat16" in features and bool(two.shaderRoundingModeRTEFloat16),
        fp16_subnormals=bool(two.shaderDenormPreserveFloat16),
        fp16_dot={"shaderFloat16", "shaderMixedFloatDotProductFloat16AccFloat32"} <= features,
        int8_dot="shaderIntegerDotProduct" in features and bool(dots.integerDotProduct4x8BitPackedSignedAccelerated),
        mixed_sign_dot=bool(dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
        float64="shaderFloat64" in features,
        keeps_non_finite=bool(two.shaderSignedZeroInfNanPreserveFloat32),
        reports_spills="pipelineExecutableInfo" in features,
        timestamp_period=limits.timestampPeriod * 1e-9,
        cache_key=f"{core.vendorID:04x}-{core.deviceID:04x}-{bytes(core.pipelineCacheUUID).hex()}",
        features=features,
    )
