"""Converts configs of Axolotl into experiment files."""
