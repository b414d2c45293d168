"""What tuning measured on this device and driver: figures by the name of a choice, in tables by subject."""

import json

from ...driver import cache
from .plan import Target

Tables = dict[str, dict[str, list[float]]]


def _entry(target: Target) -> str:
    return f"tuning/{target.device.adapter.cache_key}"


def recall(target: Target) -> Tables:
    if "tuned" not in target.facts:
        target.facts["tuned"] = json.loads(cache.read(_entry(target)) or "{}")
    return target.facts["tuned"]


def remember(target: Target, tables: Tables) -> None:
    """Tables on other subjects, such as another tier's, stay."""
    target.facts["tuned"] = recall(target) | tables
    cache.write(_entry(target), json.dumps(recall(target)).encode())
