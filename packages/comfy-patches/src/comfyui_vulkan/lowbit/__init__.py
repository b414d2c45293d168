"""Low-bit weights in ComfyUI: they stay packed, and activations are never quantised."""
