"""Composes a config from presets, experiment files and overrides, through Hydra."""
