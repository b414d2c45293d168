"""Runs ComfyUI on any GPU with a Vulkan driver."""
