"""Has each model answer and score its held-out prompts."""
