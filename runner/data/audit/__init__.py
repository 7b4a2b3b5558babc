"""Finds what is wrong with a run's training data before it is trained on. docs/audit.md says what users are told.

1. evidence.py describes each example while it is tokenized: hashes, scores, lengths and its text.
2. duplicates.py finds the rows that repeat another, with the help of edits.py.
3. judgements.py finds contradictions and measures length bias, and phrases.py finds what gives a label away.
4. findings.py runs those steps and holds their result, which report.py words.

Rows are numbered through all training sources in order. The steps work on numpy columns with one entry for each row or
answer, and read a row's text only when those columns point to it.
"""
