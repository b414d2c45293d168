"""Vulkan alone: adapters, memory, the queue and the compiler. Nothing here imports torch."""
