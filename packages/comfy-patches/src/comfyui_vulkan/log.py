"""Our lines in ComfyUI's log, each marked as ours."""

import logging
import sys

PREFIX = "[comfyui-vulkan]"

log = logging.getLogger("comfyui_vulkan")


def _mark(record: logging.LogRecord) -> bool:
    record.msg = f"{PREFIX} {record.msg}"
    return True


log.addFilter(_mark)


def say(message: str) -> None:
    """For the time before ComfyUI has set up logging."""
    print(f"{PREFIX} {message}", file=sys.stderr, flush=True)
