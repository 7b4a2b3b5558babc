"""Translates the configs of Axolotl."""
