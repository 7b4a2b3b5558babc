"""Writes trained models in the form that transformers and peft load."""
