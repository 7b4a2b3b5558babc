"""How much sampling may hold at once. Apart from the generator, so that the memory estimate needs no torch."""

# Of the memory that is free. The rest is for the passes over prompts, and on a CPU for other programs.
CACHE_SHARE = {"cuda": 0.8, "cpu": 0.5}
# Copies of the weights that make each token cheaper may take this share of it first.
COPIES_SHARE = 1 / 3
# Beyond this many, a step takes longer in proportion.
MOST_SEQUENCES = 512
# Logits, probabilities, their running sum in fp64, and the sort for `top_p`.
BYTES_PER_LOGIT = 40
