"""Finds which characters of a rendered chat are trained, and what the chat template left out."""
