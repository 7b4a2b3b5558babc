"""Bringing a config over from Axolotl."""
