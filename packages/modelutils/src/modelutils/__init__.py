"""Merges, extracts and resizes models and LoRAs in bounded memory."""
