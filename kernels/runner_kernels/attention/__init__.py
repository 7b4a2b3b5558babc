"""Tree attention: attention over a forest of token sequences that is laid out depth-first in one row."""
