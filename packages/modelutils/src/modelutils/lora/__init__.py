"""LoRA files as ComfyUI reads them: their keys, what those address in a model, and what they do to it."""
