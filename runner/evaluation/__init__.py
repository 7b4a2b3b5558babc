"""Compares runs by what their models write.

`comparison.py` leads through the steps: `entries.py` finds the runs, `answers/` has their models answer held-out
prompts, `verdict/` ranks them by the numbers that `measures/` defines, and `report/` shows the result.
"""
