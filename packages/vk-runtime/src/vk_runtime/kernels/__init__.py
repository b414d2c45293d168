"""GLSL kernels, each beside the Python that plans its launch. Nothing here touches a tensor's data."""
