"""Has each model answer its held-out prompts, and score the answers that the data gives."""
