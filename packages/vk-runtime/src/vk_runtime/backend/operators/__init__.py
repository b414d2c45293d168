"""Importing this registers every operator."""

from . import attention, convolution, layout, norm, pointwise, product, random, storage

__all__ = ["attention", "convolution", "layout", "norm", "pointwise", "product", "random", "storage"]
