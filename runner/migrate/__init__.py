"""Translates other tools' configs into experiment files.

`axolotl/`, `trl/` and `llamafactory/` each hold what is particular to one tool, and the modules beside them hold what
several share. Keys whose values carry over as they are stand in `runner.config.peers` only.
"""
