"""One tiled GEMM, which serves linear layers, batched matmuls and convolutions through exchangeable loaders."""
