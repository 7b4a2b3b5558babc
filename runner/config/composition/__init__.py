"""Gets from a command's overrides and the preset files to a `RunConfig`, through Hydra.

`compose.py` leads. `parsing` reads the overrides, and `sources` finds the user's folders and primary config in them.
Hydra composes the presets in a `session`, where it reads the user's files through `user_files`. Then `values` applies
the KEY=VALUE overrides, and `resets` drops what those have made untrue.
"""
