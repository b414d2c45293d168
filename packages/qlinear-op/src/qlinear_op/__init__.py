"""Products with packed low-bit weights. Importing this registers `torch.ops.qlinear` and the Vulkan device."""

from .formats import FORMATS, Packed
from .operators import dequantize, linear, moved, select_rows

__all__ = ["FORMATS", "Packed", "dequantize", "linear", "moved", "select_rows"]
