"""Safetensors files: checking, streaming, writing and low-bit storage. Only `pipeline` drives these."""
