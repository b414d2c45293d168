"""The PyTorch side: tensors, the operator table, the CPU fallback and statistics."""
