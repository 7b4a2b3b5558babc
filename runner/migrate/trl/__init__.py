"""Translates the YAML of TRL's command line, as in `trl sft --config FILE`. `translate.py` is the entry point."""
