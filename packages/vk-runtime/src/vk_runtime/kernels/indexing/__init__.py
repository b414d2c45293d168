"""Kernels whose addresses come from tensors or tables: gathers, scatters, resampling and pooling."""
