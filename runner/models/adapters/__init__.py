"""Chooses, attaches, reads and merges adapters."""
