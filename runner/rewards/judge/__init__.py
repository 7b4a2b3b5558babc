"""Has a model behind an OpenAI-compatible endpoint grade answers."""
