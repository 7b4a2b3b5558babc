"""Finds the layers of a loaded model that a kernel of `runner_kernels` can compute, and gives each a subclass."""
