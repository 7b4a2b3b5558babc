"""Prepares a saved model for other programs: export, GGUF, the hub and the model card."""
