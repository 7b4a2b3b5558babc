"""Translates the configs of LLaMA-Factory, with the `dataset_info.json` that describes their data."""
