"""Layer, RMS and group norms, and softmax."""
