"""Products with packed low-bit weights on the Vulkan device."""
