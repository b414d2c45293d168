"""Which layers stay in RAM when a model is larger than VRAM.

ComfyUI offloads the smallest, which often stand together, so that the GPU waits for the bus there and the bus idles
elsewhere. Spread evenly through the model, each is uploaded while others are computed.
"""

from collections.abc import Container
from types import ModuleType
from typing import Any

from comfyui_vulkan.patching import Editor

_SMALL = 4 << 20
_LARGE_SHARE = 16
_GOLDEN = 0.6180339887498949  # its multiples fall evenly between 0 and 1, however many are taken


class _Layers(list[Any]):
    """ComfyUI's list of layers, in the model's order. Sorted, it ends with those that should stay on the GPU."""

    patched: Container[str] = ()

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        if key or not all(map(_is_understood, self)):
            return super().sort(key=key, reverse=reverse)
        total = sum(entry[-4] for entry in self)

        def claim(number: int) -> tuple[bool, bool, float]:
            *_, nbytes, name, layer, _parameters = self[number]
            # A small layer costs more to upload than it saves, and a large one would need a buffer as large.
            streams = hasattr(layer, "comfy_cast_weights") and _SMALL <= nbytes <= total / _LARGE_SHARE
            return not streams, f"{name}.weight" in self.patched, number * _GOLDEN % 1

        self[:] = [self[number] for number in sorted(range(len(self)), key=claim, reverse=reverse)]


def _is_understood(entry: Any) -> bool:
    match entry:
        case (*_, int() | float(), str(), _, _):
            return True
    return False


def spread_offloaded_layers(model_patcher: ModuleType, edit: Editor) -> None:
    @edit.wrap(model_patcher.ModelPatcher)
    def _load_list(original: Any, self: Any, *args: Any, **kwargs: Any) -> list[Any]:
        layers = _Layers(original(self, *args, **kwargs))
        layers.patched = getattr(self, "patches", ())
        return layers
