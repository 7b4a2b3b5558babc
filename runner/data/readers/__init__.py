"""Reads rows from files of each format, and from the hub."""
