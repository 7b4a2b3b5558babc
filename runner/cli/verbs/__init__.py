"""One module for each verb, found by being here.

Its docstring is its line in the help. It has `USAGE`, `EXAMPLES`, `add_arguments(parser)` and `run(options)`, and
imports what is slow inside `run`, because every command imports every verb.
"""
