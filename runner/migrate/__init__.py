"""Converts configs of Axolotl and of TRL's command line into experiment files."""
