"""Compares runs by what their models write."""
