"""A PyTorch device on Vulkan, written in Python and GLSL."""
