"""Ranks runs, and decides whether one is really better."""
