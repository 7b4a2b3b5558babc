"""Scores sampled completions: built-in rewards, judges, reward models and the user's functions."""
