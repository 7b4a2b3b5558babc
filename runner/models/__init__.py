"""Loads models, with their quantization, adapters and fused kernels."""
