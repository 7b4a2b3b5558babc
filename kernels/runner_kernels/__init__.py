"""Training kernels: tensors in, tensors out. Each has a plain reference, a CPU path and a Triton path."""
