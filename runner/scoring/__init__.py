"""Pack in, log-probs out: attention, the head, the probe and the reference cache."""
