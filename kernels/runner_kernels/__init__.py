"""Training kernels, which take and return tensors. Each has a plain reference, a CPU path and a Triton path."""
