"""Samples completions, with the model itself or on vLLM, and runs the tools that they call."""
