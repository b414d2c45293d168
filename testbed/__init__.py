"""Seeded models and a ComfyUI server to run them on, for the tests and the benchmarks."""
