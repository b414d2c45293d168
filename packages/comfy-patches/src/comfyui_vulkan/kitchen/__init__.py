"""Fused operators, as a backend of comfy-kitchen and as shortcuts through the models."""
