"""Answers prompts with a saved model, for `generate` and `chat`."""
