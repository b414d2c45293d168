"""Runs ComfyUI on any GPU with a Vulkan driver.

Importing this package imports neither PyTorch nor ComfyUI: ComfyUI must be the first to import PyTorch.
"""
