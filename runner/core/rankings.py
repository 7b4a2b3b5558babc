"""What the `race` keys and the flags of `compare` have in common."""

# The measures that runs can be ranked by. Unless one is named, the first that the data allows is used.
RANKINGS = ("reward", "score", "accuracy", "ratio_accuracy", "logp")
DEFAULT_ROWS = 500  # held-out rows to score at most
