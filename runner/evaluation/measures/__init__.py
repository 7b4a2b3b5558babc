"""Holds the scores of a model, and turns them into measures and flags. Nothing here loads a model."""
