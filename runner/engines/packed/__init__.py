"""The packed engine, which lays a step's rows out as trees without padding. `loop.py` is the place to start."""
