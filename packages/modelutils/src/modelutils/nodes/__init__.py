"""The ComfyUI nodes. This folder is a node pack as it stands: link or copy it into `custom_nodes`."""

from modelutils.nodes.extension import comfy_entrypoint

WEB_DIRECTORY = "web"

__all__ = ["WEB_DIRECTORY", "comfy_entrypoint"]
