"""The operators on the Vulkan device: GLSL, and the Python that plans its launch."""
