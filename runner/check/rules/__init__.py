"""The built-in rules, one module for each topic. `base.py` says how a rule is registered."""
