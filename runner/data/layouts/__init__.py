"""Finds out what a row's columns mean, and turns the row into a prompt with its answers."""
