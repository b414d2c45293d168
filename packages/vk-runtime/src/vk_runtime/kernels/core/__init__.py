"""What all kernels share: views, expressions, arguments, source assembly, plans and the pointwise kernel."""
