"""The mathematics, as pure functions on tensors. Nothing here knows of files or key names."""
