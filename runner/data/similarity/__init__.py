"""Tells which texts are the same or nearly so, for the held-out split and the audit.

- spelling.py reduces a text to its words, so that case, spaces and punctuation no longer matter.
- comparison.py decides whether two such texts are near-duplicates.
- minhash.py finds the pairs that are worth comparing, in time that is linear in the number of texts.
- clusters.py joins pairs into clusters.

A run's split is computed again whenever the run is resumed or compared, so no result here may ever change. That is why
the hashes come from xxhash, whose algorithms are frozen, and not from a MinHash package, whose signatures may differ
between releases.
"""
