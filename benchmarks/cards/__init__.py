"""Compiles the kernels for cards that are not there, counts their instructions, and executes AMD's in an emulator."""
