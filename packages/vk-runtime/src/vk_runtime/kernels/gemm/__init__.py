"""One tiled product, which serves linear layers, batched products and convolutions through exchangeable loaders."""
