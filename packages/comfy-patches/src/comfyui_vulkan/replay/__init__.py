"""Later steps of a sampler repeat the launches of an earlier one, without the model's Python."""
