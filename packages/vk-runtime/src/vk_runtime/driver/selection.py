"""Which adapters to use, and how the environment limits them."""

import functools
import os
import re
from dataclasses import replace

from .adapter import Adapter, describe, handles
from .api import NO_DRIVER
from .errors import VulkanUnavailable
from .quirks import NO_MATRIX, apply_quirks

_KIND_RANK = ("cpu", "other", "virtual", "integrated", "discrete")
_DRIVER_RANK = {"dzn": -2, "amd": -1, "amdvlk": -1, "nvk": -1}  # where two drivers offer one GPU
_BASELINE = {
    **NO_MATRIX,
    "baseline": True,
    "fp16_arithmetic": False,
    "fp16_rounding": False,
    "fp16_dot": False,
    "int8_dot": False,
    "float64": False,
    "push_bytes": 128,
    "shared_memory": 32768,
    "max_groups": 65535,
}
_TIERS = {"matrix": {}, "portable": NO_MATRIX, "baseline": _BASELINE}


@functools.cache
def adapters() -> list[Adapter]:
    """Every GPU that the loader lists, usable or not."""
    return [apply_quirks(describe(index)) for index in range(len(handles()))]


def _merit(adapter: Adapter) -> tuple[int, ...]:
    return (
        not adapter.missing,
        _KIND_RANK.index(adapter.kind),
        _DRIVER_RANK.get(adapter.driver, 0),
        adapter.matrix_shape is not None,
        adapter.total_memory,
    )


def _find(wanted: str) -> Adapter:
    if not adapters():
        raise VulkanUnavailable(NO_DRIVER)
    numbered = [adapter for adapter in adapters() if str(adapter.index) == wanted]
    is_index = wanted.isdigit() and len(wanted) < 3  # "580" is part of a name
    named = [adapter for adapter in adapters() if wanted.lower() in adapter.name.lower()]
    if not (matches := numbered if is_index else named):
        listing = "; ".join(f"{adapter.index}: {adapter.name}" for adapter in adapters())
        raise VulkanUnavailable(f"PYTORCH_VULKAN_DEVICE names {wanted!r}, which is none of the devices ({listing}).")
    best = max(matches, key=_merit)
    if best.missing:
        raise VulkanUnavailable(f"{best.name} lacks {', '.join(best.missing)}. Update its driver.")
    return best


def limit_tier(adapter: Adapter, tier: str) -> Adapter:
    """The adapter with all that lies above `tier` hidden."""
    if tier not in _TIERS:
        raise VulkanUnavailable(f"VKRT_TIER is {tier!r}; it must be one of {', '.join(_TIERS)}.")
    return replace(adapter, **_TIERS[tier])


def _limit_memory(adapter: Adapter, limit: str) -> Adapter:
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMG])I?)?B?", limit.strip().upper())):
        raise VulkanUnavailable(f"VKRT_MEMORY_LIMIT is {limit!r}; write a size such as 6G, 512M or 64K.")
    nbytes = int(float(size[1]) * 1024 ** " KMG".index(size[2] or " "))
    return replace(adapter, total_memory=min(nbytes, adapter.total_memory), unified_memory=False)


def chosen() -> list[Adapter]:
    """The adapters behind vk:0, vk:1, ..."""
    found = [_find(part.strip()) for part in os.environ.get("PYTORCH_VULKAN_DEVICE", "").split(",")]
    found = [limit_tier(adapter, os.environ.get("VKRT_TIER") or "matrix") for adapter in found]
    if limit := os.environ.get("VKRT_MEMORY_LIMIT"):
        found = [_limit_memory(adapter, limit) for adapter in found]
    return found
