"""Writes the model card, with code that loads the model without Espalier."""
