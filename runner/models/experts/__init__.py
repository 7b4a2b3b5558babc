"""Runs the experts of a mixture with adapters or quantized weights."""
