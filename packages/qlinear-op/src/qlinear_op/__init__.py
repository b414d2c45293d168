"""Products with packed low-bit weights. Importing this registers `torch.ops.qlinear` and the Vulkan device.

Without the runtime, the package is its formats and their readers for the CPU: `formats`, `reference` and `gguf_*`.
"""

from importlib.util import find_spec

from .formats import FORMATS, Packed

if find_spec("vk_runtime"):
    from .operators import dequantize, linear, moved, select_rows

__all__ = ["FORMATS", "Packed", "dequantize", "linear", "moved", "select_rows"]
