"""Workflows that cost a software driver a second or so."""

import itertools
from pathlib import Path

from testbed.server import node, text_to_image

FAULT_NODES, PACK_NODES = (Path(__file__).with_name(f"{name}_nodes.py") for name in ("fault", "pack"))
MEBIBYTE = 1 << 20
_serial = itertools.count()


def short_prompt(checkpoint="sd15.safetensors", size=32, **sampling):
    """Samples and decodes anew each time, and needs no text encoder."""
    text = {"positive": ["text", 0], "negative": ["text", 0]}
    made = text_to_image(checkpoint, size, size, **{"steps": 1, "cfg": 1.0} | text | sampling)
    del made["positive"], made["negative"]
    return made | {"text": node("SeededText", tokens=8, width=768, serial=next(_serial))}


def held_vram(server):
    return server.get("/vulkan/status")["memory"][0]["ours"]


def unload(server):
    """Presses "Unload models", and waits until the driver has the memory back."""
    server.free(lambda: held_vram(server) < 16 * MEBIBYTE, unload_models=True)
