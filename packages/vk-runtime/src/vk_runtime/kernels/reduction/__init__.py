"""Kernels that combine the elements along dimensions: reductions, cumulative sums and sorting."""
