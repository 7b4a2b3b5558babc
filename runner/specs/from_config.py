"""Reads a config back as the frozen descriptions that components take.

The launcher and every reader of a stored run come through here, so they cannot understand a key differently.
"""
