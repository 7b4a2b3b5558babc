"""Resolves a config into a frozen run, and checks that it can work, before any weights load."""
