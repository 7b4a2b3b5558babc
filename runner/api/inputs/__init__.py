"""Turns the rows and functions that a Python caller passes into files. See `runner.core.python_inputs`."""
