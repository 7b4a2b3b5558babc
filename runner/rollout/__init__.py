"""Sampling completions, and rewarding them."""
