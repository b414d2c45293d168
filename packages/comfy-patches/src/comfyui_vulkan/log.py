"""Our lines in ComfyUI's log, each marked as ours."""

import logging

PREFIX = "[comfyui-vulkan]"

log = logging.getLogger("comfyui_vulkan")


def _mark(record: logging.LogRecord) -> bool:
    record.msg = f"{PREFIX} {record.msg}"
    return True


log.addFilter(_mark)
