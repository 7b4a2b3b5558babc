"""Adds and trains single rows of the embedding and the output head."""
