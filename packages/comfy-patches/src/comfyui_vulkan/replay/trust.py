"""Whose code is whose. What is not known to be ComfyUI's, ours, or a library of theirs counts as a custom node's."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {
    *("comfy_aimdo", "comfy_kitchen", "einops", "gguf", "numpy", "PIL", "psutil", "scipy", "torch", "torchvision"),
    *(
        "av",
        "colorama",
        "kornia",
        "packaging",
        "safetensors",
        "tqdm",
        "torchsde",
        "trampoline",
        "typing_extensions",
        "_distutils_hack",
    ),
    *("cffi", "comfyui_vulkan", "platformdirs", "qlinear_op", "vk_runtime", "vulkan"),
}
_vouched: list[str] = []


def vouch_for(folder: Path) -> None:
    """For a program that embeds ComfyUI: the code in this folder changes no model while a sampler runs."""
    _vouched.append(os.path.join(folder, ""))


class Trust:
    def __init__(self, comfyui: str, node_folders: Iterable[str]) -> None:
        self._comfyui = os.path.join(comfyui, "")
        self._node_folders = tuple(
            os.path.join(spell(folder), "") for folder in node_folders for spell in (os.fspath, os.path.realpath)
        )

    def pack(self, file: str) -> str | None:
        """The name of the node pack that a file belongs to."""
        folder = next(filter(file.startswith, self._node_folders), None)
        return folder and Path(file.removeprefix(folder)).parts[0]

    def stranger(self, file: str, module: str) -> str | None:
        """None for a trusted module, and else a name for it."""
        if pack := self.pack(file):
            return pack
        is_core = file.startswith(self._comfyui) and "site-packages" not in file.removeprefix(self._comfyui)
        return None if is_core or module.partition(".")[0] in _LIBRARIES or file.startswith(tuple(_vouched)) else module

    def stranger_behind(self, code: CodeType, namespace: dict[str, Any]) -> str | None:
        """The same for a function. Some nodes edit ComfyUI's source, and execute that among ComfyUI's own globals."""
        module = str(namespace.get("__name__", "unnamed code"))
        if code.co_filename != "<string>":
            return self.stranger(code.co_filename, module)
        is_generated = module.startswith("namedtuple_") or "__create_fn__" in (
            *code.co_names,
            *code.co_qualname.split("."),
        )
        return None if is_generated else f"code that was made at run time in {module}"
