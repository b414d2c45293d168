"""What ran where, since it was last asked."""

import os
from collections import Counter
from typing import Any

from . import devices

_on_cpu: Counter[str] = Counter()


def count_cpu(what: str, reason: str) -> None:
    _on_cpu[f"{what}: {reason}"] += 1


def fell_back(what: str, reason: str) -> None:
    """Counts an operator that has to run on the CPU or, under VKRT_STRICT=1, forbids it."""
    if os.environ.get("VKRT_STRICT") == "1":
        raise NotImplementedError(f"{what} would run on the CPU ({reason}), which VKRT_STRICT=1 forbids.")
    count_cpu(what, reason)


def take() -> dict[str, Any]:
    """Returns the counts and clears them. Queued work is sent off first, so that it is counted."""
    launched: Counter[str] = Counter()
    uploaded = downloaded = spilled = replayed = 0
    for gpu in devices.opened():
        queue, transfers = gpu.device.queue, gpu.device.transfers
        with gpu.device.lock:
            if not gpu.device.commands.lost:
                queue.flush()
            launched += queue.launched
            uploaded, downloaded = uploaded + transfers.uploaded, downloaded + transfers.downloaded
            spilled, replayed = spilled + queue.spilled, replayed + queue.replayed
            queue.launched.clear()
            transfers.uploaded = transfers.downloaded = queue.spilled = queue.replayed = 0
    on_cpu = dict(_on_cpu)
    _on_cpu.clear()
    return {
        "gpu": dict(launched),
        "cpu": on_cpu,
        "replayed": replayed,
        "uploaded_bytes": uploaded,
        "downloaded_bytes": downloaded,
        "spilled_bytes": spilled,
    }
