"""Scaled dot-product attention, in memory that is linear in the sequence."""
